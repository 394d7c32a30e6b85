/** Chooses the two axes that are shown, the place on the others, and a cell to go to. */
import { useState } from "preact/hooks";
import { Select } from "../../charts/controls";
import { type Index, type Plane, parseIndex, sizeOf, withAxis } from "../../lib/tensors/slicing";
import type { Summary } from "./answers";
import type { DisplayProps } from "./display";

interface AxisProps extends DisplayProps {
  /** Further axes that are on the screen whole, and so need no slider. */
  spread: readonly number[];
  onPlane(plane: Plane): void;
}

export function AxisControls(props: AxisProps) {
  const { shape, axes, plane, at } = props;
  if (shape.length < 2) return null;
  const options = axes.map((label, axis) => [String(axis), label] as const);
  return (
    <div class="toolbar">
      {(["rows", "columns"] as const).map((side) => (
        <Select
          key={side}
          label={side === "rows" ? "Rows" : "Columns"}
          value={String(plane[side])}
          options={options}
          onChange={(axis) => props.onPlane(withAxis(plane, side, Number(axis)))}
        />
      ))}
      {shape.map(
        (size, axis) =>
          size > 1 &&
          !props.spread.includes(axis) &&
          axis !== plane.rows &&
          axis !== plane.columns && (
            <label key={axes[axis]} class="field tensor-slider">
              <span>{axes[axis]}</span>
              <input
                type="range"
                aria-label={axes[axis]}
                max={size - 1}
                value={at[axis]}
                onInput={(event) => props.onPick(at.with(axis, event.currentTarget.valueAsNumber))}
              />
              <output>{at[axis]}</output>
            </label>
          ),
      )}
    </div>
  );
}

interface JumpProps {
  shape: Index;
  summary: Summary | null | undefined;
  onJump(index: Index): void;
}

export function JumpControls({ shape, summary, onJump }: JumpProps) {
  const [problem, setProblem] = useState("");
  if (sizeOf(shape) < 2) return null;
  const typed = (event: KeyboardEvent) => {
    if (event.key !== "Enter") return setProblem("");
    const index = parseIndex((event.target as HTMLInputElement).value, shape);
    if (typeof index === "string") setProblem(index);
    else onJump(index);
  };
  const jump = (label: string, index: Index | null | undefined) => (
    <button
      type="button"
      class="button"
      disabled={!index}
      onClick={() => index && onJump([...index])}
    >
      {label}
    </button>
  );
  return (
    <span class="field">
      <span>Go to</span>
      <input
        type="text"
        size={9}
        aria-label="Go to index"
        placeholder={shape.map(() => 0).join(", ")}
        onKeyDown={typed}
      />
      {jump("Largest", summary?.largest)}
      {jump(
        summary?.stats.inf && !summary.stats.nan ? "First ∞" : "First NaN",
        summary?.first_non_finite,
      )}
      {problem && <output class="chip error">{problem}</output>}
    </span>
  );
}
