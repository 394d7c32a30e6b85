import type { Distribution } from "../../lib/distribution";
import { formatCount, formatNumber, formatShare } from "../../lib/format";

const number = (value: number) => formatNumber(Number.isNaN(value) ? null : value);

/** A label, the exact value, and how to shorten it. */
const ROWS: [string, (one: Distribution) => number, (value: number) => string][] = [
  ["mean", (one) => one.mean, number],
  ["std", (one) => one.std, number],
  ["min", (one) => one.min, number],
  ["max", (one) => one.max, number],
  ["norm", (one) => one.norm, number],
  ["zeros", (one) => one.zero / one.count || 0, formatShare],
  ["NaN, ∞", (one) => one.nan + one.inf, formatCount],
  ["values", (one) => one.count, formatCount],
];

/** A tensor's statistics at one step, with the compared run's beneath. */
export function Statistics({ own, other }: { own: Distribution; other?: Distribution }) {
  return (
    <dl class="statistics">
      {ROWS.map(([label, read, format]) => (
        <div key={label} class={label.startsWith("NaN") && read(own) > 0 ? "broken" : ""}>
          <dt>{label}</dt>
          <dd title={String(read(own))}>{format(read(own))}</dd>
          {other && (
            <dd class="other" title={String(read(other))}>
              {format(read(other))}
            </dd>
          )}
        </div>
      ))}
    </dl>
  );
}
