import { type ComponentChildren, Fragment } from "preact";
import { formatNumber } from "../lib/format";
import { type Cell, NON_FINITE, PRESENT, SKIPPED } from "../lib/grid";

export type Fact = readonly [label: string, value: ComponentChildren];

/** Labelled values under an optional title, as in a read-out. */
export function Facts({ title, facts }: { title?: string; facts: readonly Fact[] }) {
  return (
    <>
      {title && <strong>{title}</strong>}
      <dl class="readout">
        {facts.map(([label, value]) => (
          <Fragment key={label}>
            <dt>{label}</dt>
            <dd>{value}</dd>
          </Fragment>
        ))}
      </dl>
    </>
  );
}

export function describeCell({ low, high, marks }: Cell, format = (v: number) => formatNumber(v)) {
  if (!(marks & PRESENT)) return "not logged";
  const ends = Number.isNaN(low) ? [] : [...new Set([format(low), format(high)])];
  const parts = [
    ends.join(" to "),
    marks & NON_FINITE && "holds NaN or ∞",
    marks & SKIPPED && "overflow, skipped by the loss scaler",
  ];
  return parts.filter(Boolean).join("; ") || "undefined";
}
