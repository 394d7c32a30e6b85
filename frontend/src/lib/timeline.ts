/** Data over steps, as `views/timeline.py` sends it: columns that a refresh only adds to. */
import { indexAtOrBefore } from "./search";

export type Numbers = Float64Array | Float32Array | Uint32Array | Uint8Array;

/** Each array holds the same number of items for every column, column after column. */
export interface Timeline<Head = unknown, Arrays = object> {
  head: Head;
  /** `first` and `last` are the steps that each column spans. */
  arrays: Arrays & { first: Float64Array; last: Float64Array };
  /** How many columns of the previous answer go before these. With any, `head` is left out. */
  kept: number;
  cursor: string;
}

function mapArrays<T extends Timeline>(
  timeline: T,
  change: (array: Numbers, width: number, name: string) => Numbers,
): T {
  const columns = timeline.arrays.first.length;
  const arrays = Object.entries(timeline.arrays).map(([name, array]) => [
    name,
    change(array, array.length / columns || 0, name),
  ]);
  return { ...timeline, arrays: Object.fromEntries(arrays) };
}

/** The whole timeline, from the `previous` one and the answer to its cursor. */
export function extend<T extends Timeline>(previous: T | undefined, update: T): T {
  if (!previous || update.kept === 0) return update;
  const addedColumns = update.arrays.first.length;
  const joined = mapArrays(previous, (old, oldWidth, name) => {
    const added = (update.arrays as Record<string, Numbers>)[name] as Numbers;
    // New columns can need more room: further bins, or numbers beyond float32.
    const addedWidth = added.length / addedColumns || 0;
    const width = Math.max(oldWidth, addedWidth);
    const widest = added.BYTES_PER_ELEMENT > old.BYTES_PER_ELEMENT ? added : old;
    const size = (update.kept + addedColumns) * width;
    const whole = new (widest.constructor as new (size: number) => Numbers)(size);
    for (let at = 0; at < update.kept; at++) {
      whole.set(old.subarray(at * oldWidth, (at + 1) * oldWidth), at * width);
    }
    for (let at = 0; at < addedColumns; at++) {
      whole.set(added.subarray(at * addedWidth, (at + 1) * addedWidth), (update.kept + at) * width);
    }
    return whole;
  });
  return { ...joined, cursor: update.cursor };
}

/** The column that holds `step`, or else the closest one; −1 when there is none. */
export function columnAt({ arrays: { first, last } }: Timeline, step: number): number {
  const before = indexAtOrBefore(first, step);
  const [end, next] = [last[before], first[before + 1]];
  if (next === undefined) return before;
  return end !== undefined && step - end <= next - step ? before : before + 1;
}

/** The columns closest to the steps `first` to `last`. */
export function crop<T extends Timeline>(timeline: T, first: number, last: number): T {
  const [start, end] = [columnAt(timeline, first), columnAt(timeline, last) + 1];
  return mapArrays(timeline, (array, width) => array.subarray(start * width, end * width));
}
