import assert from "node:assert/strict";
import { test } from "node:test";
import { matcher, treeRows } from "./tree";

const names = ["stem", "block/conv", "block/relu", "block", "taps/a", "head"];

test("a layer that holds others leads them, though it finishes after them", () => {
  const rows = treeRows(names, new Set()).map((row) => [row.path, row.depth, row.isLayer]);
  assert.deepEqual(rows, [
    ["stem", 0, true],
    ["block", 0, true],
    ["block/conv", 1, true],
    ["block/relu", 1, true],
    ["taps", 0, false],
    ["taps/a", 1, true],
    ["head", 0, true],
  ]);
});

test("a closed group hides its members and still knows them", () => {
  const [, block, next] = treeRows(names, new Set(["block"]));
  assert.deepEqual(block?.members, ["block/conv", "block/relu", "block"]);
  assert.equal(next?.path, "taps");
});

test("a search is words, not a pattern", () => {
  assert.deepEqual(names.filter(matcher(" RELU  blo")), ["block/relu"]);
  assert.deepEqual(names.filter(matcher("(.*")), []);
});
