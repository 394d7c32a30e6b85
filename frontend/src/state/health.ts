/** How each layer is doing at the selected step, for any view that colours or marks layers. */
import { computed, type ReadonlySignal } from "@preact/signals";
import type { Finding } from "../api/types";
import type { ColorScale } from "../lib/colors";
import type { Kind, Metric } from "../lib/metrics";

export interface LayerValues {
  readonly metric: Metric;
  readonly kind: Kind;
  /** Spans the whole run, so colours compare across steps. */
  readonly scale: ColorScale;
  /** The worst value among these calls or layers; NaN if one holds non-finite values. */
  worst(names: Iterable<string>): number | undefined;
}

/** The Overview's metric at the selected step; null until it has loaded. */
export const layerValues: ReadonlySignal<LayerValues | null> = computed(() => null);

/** The findings of each layer that has some, the most severe first. */
export const findingsByLayer: ReadonlySignal<ReadonlyMap<string, Finding[]>> = computed(
  () => new Map(),
);
