import { transport } from "../api/client";
import { formatCount } from "../lib/format";
import { nearestIndex } from "../lib/search";
import { step, steps } from "../state/run";
import { chosen, select } from "../state/selection";

/** Goes `by` steps along the slider. */
export function moveStep(by: number): void {
  const all = steps.value;
  const index = nearestIndex(all, step.value ?? 0) + by;
  const next = all[Math.min(all.length - 1, Math.max(0, index))];
  if (next !== undefined) select({ step: next });
}

export function StepSlider() {
  const [all, current] = [steps.value, step.value];
  if (current === null) return null;
  const index = nearestIndex(all, current);
  const following = chosen.step.value === "";
  const typed = (input: HTMLInputElement) => {
    const wanted = Number.parseInt(input.value.replaceAll(",", ""), 10);
    if (!Number.isNaN(wanted)) select({ step: all[nearestIndex(all, wanted)] ?? null });
    input.value = formatCount(step.value ?? 0);
  };
  return (
    <div class="steps">
      <span class="muted">Step</span>
      {/* Keyed and uncontrolled, so that a refresh does not wipe what is being typed. */}
      <input
        key={current}
        type="text"
        inputMode="numeric"
        aria-label="Step number"
        defaultValue={formatCount(current)}
        onChange={(event) => typed(event.currentTarget)}
      />
      <button
        type="button"
        aria-label="Previous step"
        title="Previous step (←)"
        disabled={index === 0}
        onClick={() => moveStep(-1)}
      >
        ‹
      </button>
      <input
        type="range"
        aria-label="Step"
        aria-valuetext={formatCount(current)}
        min={0}
        max={all.length - 1}
        value={index}
        onInput={(event) => select({ step: all[event.currentTarget.valueAsNumber] ?? null })}
      />
      <button
        type="button"
        aria-label="Next step"
        title="Next step (→)"
        disabled={index === all.length - 1}
        onClick={() => moveStep(1)}
      >
        ›
      </button>
      {transport.live && (
        <button
          type="button"
          class="button live"
          title="Follow the newest step"
          aria-pressed={following}
          onClick={() => select({ step: following ? current : null })}
        >
          Live
        </button>
      )}
    </div>
  );
}
