/** Which units of an activation fire, over time. */
import type { Timeline } from "./timeline";

export const ALL_VALUES = 255;

/** `active` and `saturated` are shares of each row's values, in 255ths. */
export type UnitTimeline = Timeline<
  { most_rows: number; saturated_from: number },
  Record<"active" | "saturated", Uint8Array> &
    Record<"units" | "dead_units" | "saturated_units", Uint32Array> & { step: Float64Array }
>;

export function unitAt({ head, arrays }: UnitTimeline, row: number, column: number) {
  const units = arrays.units[column] ?? 0;
  const perRow = Math.ceil(units / head.most_rows);
  if (!(row * perRow < units)) return null;
  const at = column * (arrays.active.length / arrays.first.length) + row;
  const [active = 0, saturated = 0] = [arrays.active[at], arrays.saturated[at]];
  const stuck = saturated >= head.saturated_from;
  return {
    first: row * perRow,
    last: Math.min(units, (row + 1) * perRow) - 1,
    active: active / ALL_VALUES,
    saturated: saturated / ALL_VALUES,
    state: active === 0 ? ("silent" as const) : stuck ? ("saturated" as const) : null,
  };
}

/** The rows, those that were silent or saturated for longest first. */
export function rowsByTrouble(units: UnitTimeline): number[] {
  const columns = [...units.arrays.first.keys()];
  const rows = Array.from(
    { length: units.arrays.active.length / columns.length || 0 },
    (_, row) => row,
  );
  const trouble = rows.map(
    (row) => columns.filter((column) => unitAt(units, row, column)?.state).length,
  );
  return rows.sort((a, b) => (trouble[b] as number) - (trouble[a] as number));
}
