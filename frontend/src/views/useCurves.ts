import { useMemo } from "preact/hooks";
import type { Curve } from "../charts/Curves";
import { type Grid, rowCells } from "../lib/grid";
import { otherRun } from "../state/compare";
import { run } from "../state/run";

/** The row called `name` in the run's grid and in the compared run's. */
export function useCurves(name: string, own: Grid | undefined, other: Grid | undefined): Curve[] {
  const runs = [run.value, otherRun.value];
  return useMemo(
    () =>
      [own, other].map((grid, index) => {
        const row = grid?.head.names.indexOf(name) ?? -1;
        return { name: runs[index] ?? "", cells: grid && row >= 0 ? rowCells(grid, row) : [] };
      }),
    [name, own, other, ...runs],
  );
}
