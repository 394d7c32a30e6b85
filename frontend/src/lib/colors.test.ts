import assert from "node:assert/strict";
import { test } from "node:test";
import { NAN_RGB, ratioScale, sequentialScale, signedScale } from "./colors";

test("a log scale spaces decades evenly and puts zero at its low end", () => {
  const scale = sequentialScale(1e-8, 1, true);
  assert.ok(Math.abs(scale.position(1e-4) - 0.5) < 1e-12);
  assert.deepEqual([0, 1e-20, 5].map(scale.position), [0, 0, 1]);
});

test("signed values and ratios are centred on no difference", () => {
  assert.equal(signedScale(1e308, false).position(0), 0.5);
  assert.equal(signedScale(0, true).position(0), 0.5);
  assert.ok(Math.abs(ratioScale(10, false).position(1) - 0.5) < 1e-12);
});

test("only non-finite values get the NaN colour", () => {
  const scale = sequentialScale(2, 2);
  assert.equal(scale.rgb(Number.NaN), NAN_RGB);
  assert.equal(scale.rgb(Number.POSITIVE_INFINITY), NAN_RGB);
  for (const value of [1, 2, 3]) assert.notEqual(scale.rgb(value), NAN_RGB);
});
