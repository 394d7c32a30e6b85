/** In words: how often the step was traced, and whether its graph grew. */
import { formatCount, plural } from "../format";
import { append } from "./diagram";

interface Trace {
  function: string;
  ops: number;
}

/** A short last batch, and an optimizer making its variables, each cost one harmless retrace. */
const HARMLESS_RETRACES = 2;

/** Of the function that was traced most; a step may run several, each traced once. */
export function describeRetracing(all: Trace[]): { text: string; isWorrying: boolean } | null {
  const byFunction = new Map<string, Trace[]>();
  for (const trace of all) append(byFunction, trace.function, trace);
  const [traces = []] = [...byFunction.values()].sort((a, b) => b.length - a.length);
  const subject = byFunction.size > 1 ? `The function ${traces[0]?.function}` : "The step";
  const [first, last] = [traces[0], traces.at(-1)];
  if (!first || !last) return null;
  const retraces = traces.length - 1;
  if (first.function === "eager step") {
    const text = "The step runs eagerly. Its ops are those that the first logged step ran.";
    return { text, isWorrying: false };
  }
  if (retraces === 0) {
    return { text: `${subject} was traced once: ${plural(first.ops, "op")}.`, isWorrying: false };
  }
  const times = retraces === 1 ? "once" : `${formatCount(retraces)} times`;
  const change = `from ${formatCount(first.ops)} to ${plural(last.ops, "op")}`;
  const size =
    last.ops === first.ops
      ? "the graph did not grow"
      : `the graph ${last.ops > first.ops ? "grew" : "shrank"} ${change}`;
  return {
    text: `${subject} was retraced ${times}, and ${size}.`,
    isWorrying: retraces > HARMLESS_RETRACES,
  };
}
