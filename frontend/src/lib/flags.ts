/** How to read a measurement: the bits of `Flag` in `records/measurement.py`. */

export const STEP_SKIPPED = 8;

const FLAGS = [
  [1, "masked", "Padded positions were left out."],
  [2, "sampled", "The histogram counts a sample; the statistics are of all values."],
  [4, "logits", "This is the gradient at the logits, before the softmax or sigmoid."],
  [STEP_SKIPPED, "step skipped", "The loss scaler met an overflow and left the weights alone."],
  [16, "sparse", "Stored sparsely; the values left out count as zeros."],
  [32, "one worker", "One worker's share of the gradient, not the sum over workers."],
  [64, "accumulating", "The optimizer only added this step's gradient to its accumulator."],
  [128, "estimated", "Even the statistics are of a sample: the device had no room for more."],
] as const;

export function describeFlags(flags: number) {
  return FLAGS.filter(([bit]) => flags & bit).map(([, label, meaning]) => ({ label, meaning }));
}
