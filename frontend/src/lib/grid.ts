/** Rows of numbers over steps. A cell that stands for several keeps their lowest and highest. */
import type { Numbers, Timeline } from "./timeline";

/** The bits of `marks`, as in `views/grid.py`. */
export const PRESENT = 1;
export const NON_FINITE = 2;
export const SKIPPED = 4;

export type Grid<Head = object> = Timeline<
  Head & { names: string[]; names_per_row: number },
  { low: Numbers; high?: Numbers; marks: Uint8Array }
>;

export interface Cell {
  first: number;
  last: number;
  low: number;
  high: number;
  marks: number;
}

export const rowCount = ({ head }: Grid) => Math.ceil(head.names.length / head.names_per_row);

export function cellAt(grid: Grid, row: number, column: number): Cell {
  const { first, last, low, high = low, marks } = grid.arrays;
  const at = column * rowCount(grid) + row;
  return {
    first: first[column] ?? Number.NaN,
    last: last[column] ?? Number.NaN,
    low: low[at] ?? Number.NaN,
    high: high[at] ?? Number.NaN,
    marks: marks[at] ?? 0,
  };
}

export function rowCells(grid: Grid, row: number): Cell[] {
  return Array.from(grid.arrays.first, (_, column) => cellAt(grid, row, column));
}

const MEDIAN_SAMPLE = 63;

function sampledMedian(values: Numbers, start: number, stride: number, log: boolean): number {
  const count = Math.ceil((values.length - start) / stride);
  const sample: number[] = [];
  for (let at = 0; at < count; at += Math.max(1, count / MEDIAN_SAMPLE)) {
    const value = values[start + Math.floor(at) * stride] as number;
    if (Number.isFinite(value) && (!log || value > 0)) sample.push(value);
  }
  return Float64Array.from(sample).sort()[sample.length >> 1] ?? Number.NaN;
}

/** A row's usual value, against which a spike is told. */
export const rowMedian = (grid: Grid, row: number) =>
  sampledMedian(grid.arrays.low, row, rowCount(grid), false);

// One value of 1e-40 or 1e38 must not press all the others into one colour.
const MOST_DECADES_FROM_MEDIAN = 8;

/** The range of the finite values (on a log scale, the positive ones) and their median. */
export function gridRange(grid: Grid, log: boolean) {
  const { low: lows, high: highs = lows } = grid.arrays;
  let [low, high] = [Number.POSITIVE_INFINITY, Number.NEGATIVE_INFINITY];
  for (const values of new Set([lows, highs])) {
    for (let at = 0; at < values.length; at++) {
      const value = values[at] as number;
      if (!Number.isFinite(value) || (log && value <= 0)) continue;
      if (value < low) low = value;
      if (value > high) high = value;
    }
  }
  if (low > high) return { low: 0, high: 0, median: 0 };
  const median = sampledMedian(lows, 0, 1, log);
  if (!log || Number.isNaN(median)) return { low, high, median };
  const reach = 10 ** MOST_DECADES_FROM_MEDIAN;
  return { low: Math.max(low, median / reach), high: Math.min(high, median * reach), median };
}
