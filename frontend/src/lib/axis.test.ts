import assert from "node:assert/strict";
import { test } from "node:test";
import { type Axis, logAxisWithZero, stepAxis, valueAxis } from "./axis";

const labels = (axis: Axis, count: number) => axis.ticks(count).map((tick) => tick.label);

test("labels tell a narrow range apart", () => {
  assert.deepEqual(labels(valueAxis(0.9989, 1.0011), 2), ["0.999", "1", "1.001"]);
});

test("a log axis over twenty decades labels every fifth", () => {
  const axis = valueAxis(1e-21, 2, { log: true });
  assert.deepEqual(labels(axis, 4), ["1e−20", "1e−15", "1e−10", "1e−5", "1"]);
});

test("any range gives a usable axis", () => {
  const ranges = [
    [0, 0],
    [5, 5],
    [-1.7e308, 1.7e308],
    [1e-300, 2e-300],
    [Number.POSITIVE_INFINITY, Number.NEGATIVE_INFINITY],
  ] as const;
  for (const [low, high] of ranges) {
    for (const log of [false, true]) {
      const ticks = valueAxis(low, high, { log }).ticks(5);
      assert.ok(ticks.length > 0 && ticks.length <= 10, `${low} to ${high}`);
      assert.ok(ticks.every(({ position }) => position > -1e-9 && position < 1 + 1e-9));
    }
  }
});

test("logged steps are evenly spaced, whatever their gaps", () => {
  const axis = stepAxis([0, 1, 10, 1000]);
  assert.deepEqual([0, 1, 10, 505, 1000].map(axis.position), [0.125, 0.375, 0.625, 0.75, 0.875]);
  assert.deepEqual([-1, 0.6, 2].map(axis.stepAt), [0, 10, 1000]);
  assert.ok(axis.position(1001) > 1);
});

test("steps are labelled at round numbers", () => {
  const axis = stepAxis(Array.from({ length: 200 }, (_, step) => step));
  assert.deepEqual(labels(axis, 5), ["0", "50", "100", "150"]);
  assert.deepEqual(labels(axis, 14).slice(0, 6), ["0", "20", "40", "60", "80", "100"]);
  assert.deepEqual(labels(stepAxis([47, 141, 235]), 5), ["47", "141", "235"]);
});

test("zero has a place of its own under a log axis", () => {
  const axis = logAxisWithZero(1e-4, 1);
  assert.deepEqual(axis.ticks(5)[0], { position: axis.position(0), label: "0" });
  assert.ok(axis.position(0) - axis.position(1e-4) > 0.1);
  assert.ok(Math.abs(axis.valueAt(axis.position(0.01)) - 0.01) < 1e-12);
});
