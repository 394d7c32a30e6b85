/** Ties charts over steps to the selection. */
import { formatSteps } from "../lib/format";
import { palette } from "../state/host";
import { step } from "../state/run";
import { select } from "../state/selection";
import { shownSteps, zoom } from "../state/zoom";

export function overSteps(label: string) {
  return {
    label,
    steps: shownSteps.value,
    step: step.value,
    palette: palette.value,
    onStep: (picked: number) => select({ step: picked }),
  };
}

export function ZoomReset() {
  if (!zoom.value) return null;
  return (
    <span class="muted">
      Zoomed to {formatSteps(zoom.value.first, zoom.value.last)}.{" "}
      <button type="button" class="link" onClick={() => select({ zoom: "" })}>
        Show all steps
      </button>
    </span>
  );
}
