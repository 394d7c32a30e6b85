import assert from "node:assert/strict";
import { test } from "node:test";
import { bestIn, type Column, RUN, type Summary, searchRows, sortRows, valueColumns } from "./runs";

function summary(run: string, loss: number, hyperparameters: Summary["hyperparameters"]): Summary {
  const score = { final: loss, final_step: 9, better: "lower", best: 0.1, best_step: 3 } as const;
  const rest = { error: null, revision: "", attempts: 1, steps: 10, worst: null, findings: 0 };
  return { ...rest, run, scores: { loss: score }, hyperparameters };
}

const summaries = [
  summary("run10", 0.5, { optimizer: "Adam", batch_size: 32, constructor: 1 }),
  summary("run9", Number.NaN, { optimizer: "SGD", batch_size: 32 }),
  summary("run2", 0.25, { optimizer: "Adam", batch_size: 32 }),
];
const rows = [
  ...summaries.map((one) => ({ run: one.run, summary: one })),
  { run: "late", summary: undefined },
];
const names = (some: { run: string }[]) => some.map(({ run }) => run).join();

test("only the hyperparameters that differ get a column", () => {
  assert.deepEqual(
    valueColumns(summaries).map(({ id }) => id),
    ["steps", "final:loss", "best:loss", "setting:optimizer", "setting:constructor"],
  );
});

test("a NaN is never the best run, in either order", () => {
  const loss = valueColumns(summaries)[1] as Column;
  assert.equal(names(sortRows(rows, loss, false)), "run2,run10,late,run9");
  assert.equal(names(sortRows(rows, loss, true)), "run10,run2,late,run9");
  assert.equal(bestIn(loss, summaries), 0.25);
  assert.equal(names(sortRows(rows, RUN, false)), "late,run2,run9,run10");
});

test("a search finds a hyperparameter's value", () => {
  assert.equal(names(searchRows(rows, "optimizer=adam run1")), "run10");
});

test("a search finds a small number however it is written", () => {
  const rates = [5e-5, 1e-3].map((rate) => ({ run: `${rate}`, summary: summary("", 1, { rate }) }));
  for (const text of ["5e-5", "5e-05", "5e−5", "0.00005"]) {
    assert.equal(names(searchRows(rates, `rate=${text}`)), "0.00005");
  }
  assert.equal(names(searchRows(rates, "rate=1e-3")), "0.001");
});
