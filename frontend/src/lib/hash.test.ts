import assert from "node:assert/strict";
import { test } from "node:test";
import { readHash, writeHash } from "./hash";

test("any name survives the URL, beside TensorBoard's own entries", () => {
  const values = new Map([["layer", "a/b#2 &c=+%層"]]);
  const hash = writeHash("#layerlens&regexInput=x%20y&p.layerlens.step=3", values);
  assert.ok(hash.startsWith("#layerlens&regexInput=x%20y&p.layerlens.layer="));
  assert.deepEqual(readHash(hash), values);
});

test("a mangled link does not throw", () => {
  assert.equal(readHash("#p.layerlens.run=%E0%A4%A&p.layerlens.step=3").get("step"), "3");
});
