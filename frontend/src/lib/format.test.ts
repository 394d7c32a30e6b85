import assert from "node:assert/strict";
import { test } from "node:test";
import { formatBytes, formatNumber, formatShape, formatShare } from "./format";

test("numbers keep three digits at any size", () => {
  const cases: [number, string][] = [
    [0.012345, "0.0123"],
    [-1.5, "−1.5"],
    [1234.5, "1235"],
    [1e-30, "1e−30"],
    [-2.567e8, "−2.57e8"],
    [Number.NaN, "NaN"],
    [Number.NEGATIVE_INFINITY, "−∞"],
  ];
  for (const [value, text] of cases) assert.equal(formatNumber(value), text);
});

test("a share never rounds to none or all", () => {
  assert.deepEqual([0, 1e-9, 0.5, 0.99999, 1].map(formatShare), [
    "0%",
    "<0.1%",
    "50%",
    ">99.9%",
    "100%",
  ]);
});

test("shapes and sizes", () => {
  assert.equal(formatShape([null, 8]), "? × 8");
  assert.equal(formatShape([]), "scalar");
  assert.equal(formatBytes(440e6), "440 MB");
});
