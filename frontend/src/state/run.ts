/** The selection, resolved against what the server has. */
import { computed, signal } from "@preact/signals";
import { useEffect } from "preact/hooks";
import { get } from "../api/client";
import { follow } from "../api/query";
import type { RunInfo, RunList } from "../api/types";
import { nearestIndex } from "../lib/search";
import { reloads } from "./host";
import { chosen } from "./selection";

export const runList = follow(() => [String(reloads.value), () => get<RunList>("runs")]);

/** The selected run's name; null when there is no LayerLens run. */
export const run = computed(() => chosen.run.value || (runList.value.data?.runs[0] ?? null));

/** What names the selected run and attempt in a request; null without a run. */
export const runParams = computed(() =>
  run.value === null ? null : { run: run.value, attempt: chosen.attempt.value || null },
);

const runQuery = follow(() => {
  const params = runParams.value;
  return params && [JSON.stringify([params, reloads.value]), () => get<RunInfo>("run", params)];
});

export const runInfo = computed(() => runQuery.value.data);

/** Changes only when the selected run has new data. Pass it to `useQuery` to follow along. */
export const revision = computed(() => runInfo.value?.revision ?? "");

const viewSteps = signal<ArrayLike<number> | null>(null);

/** The steps on the slider, ascending. */
export const steps = computed(() => viewSteps.value ?? runInfo.value?.steps ?? []);

/** Puts a view's own steps (snapshots, checkpoints) on the slider while it shows. Memoise them. */
export function useSliderSteps(own: ArrayLike<number> | null): void {
  useEffect(() => {
    viewSteps.value = own;
    return () => {
      viewSteps.value = null;
    };
  }, [own]);
}

/** The selected step, always one of `steps`; null when there are none. */
export const step = computed(() => {
  const wanted = Number.parseInt(chosen.step.value, 10);
  const all = steps.value;
  return all[Number.isNaN(wanted) ? all.length - 1 : nearestIndex(all, wanted)] ?? null;
});
