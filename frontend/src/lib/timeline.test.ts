import assert from "node:assert/strict";
import { test } from "node:test";
import { columnAt, crop, extend } from "./timeline";

const timeline = (first: number[], last: number[], pairs: number[], kept = 0) => ({
  head: kept ? null : "head",
  arrays: {
    first: Float64Array.from(first),
    last: Float64Array.from(last),
    pairs: Uint8Array.from(pairs),
  },
  kept,
  cursor: "",
});

test("an update replaces the unfinished column and adds the new ones", () => {
  const before = timeline([0, 2], [1, 2], [1, 2, 3, 4]);
  const update = timeline([2, 4], [3, 4], [5, 6, 7, 8], 1);
  assert.deepEqual(extend(before, update), timeline([0, 2, 4], [1, 3, 4], [1, 2, 5, 6, 7, 8]));
  assert.deepEqual(extend(before, timeline([], [], [], 2)), before);
});

test("wider columns pad the earlier ones", () => {
  const joined = extend(timeline([0], [0], [1, 2]), timeline([1], [1], [3, 4, 5], 1));
  assert.deepEqual([...joined.arrays.pairs], [1, 2, 0, 3, 4, 5]);
});

test("a step finds the column that holds it, or the closest", () => {
  const sparse = timeline([10, 100], [50, 200], [1, 2, 3, 4]);
  const columns = [0, 50, 70, 80, 999].map((step) => columnAt(sparse, step));
  assert.deepEqual(columns, [0, 0, 0, 1, 1]);
  assert.deepEqual(crop(sparse, 150, 150), timeline([100], [200], [3, 4]));
});
