/** The parts that the panel beside the graph is made of. */
import type { ComponentChildren } from "preact";
import type { Box } from "../../lib/graph/diagram";

export type Row = readonly [label: ComponentChildren, value: ComponentChildren];

const MOST_ROWS = 60;

/** A titled table; nothing without rows. */
export function Facts({ title, rows }: { title?: string; rows: readonly Row[] }) {
  if (rows.length === 0) return null;
  return (
    <section>
      {title && <h3>{title}</h3>}
      <dl class="graph-facts">
        {rows.slice(0, MOST_ROWS).map(([label, value], index) => (
          <div key={index}>
            <dt>{label}</dt>
            <dd>{value}</dd>
          </div>
        ))}
      </dl>
      {rows.length > MOST_ROWS && <span class="muted">and {rows.length - MOST_ROWS} more</span>}
    </section>
  );
}

export function BoxLink({ box, reveal }: { box: Box; reveal(box: Box): void }) {
  return (
    <button type="button" class="link" title={box.name} onClick={() => reveal(box)}>
      {box.role === "layer" || box.role === "op" ? box.name : box.label}
    </button>
  );
}
