/** What the run's numbers say about a box. A group answers for its worst member. */
import type { Finding } from "../../api/types";
import { type Box, contents, type Diagram } from "../../lib/graph/diagram";
import { bySeverity, findingsByLayer, layerValues } from "../../state/health";

const callsIn = (diagram: Diagram, box: Box) =>
  contents(diagram, box).filter((member) => member.layer !== null);

export function valueAt(diagram: Diagram, box: Box): number | undefined {
  // A layer's bare name would stand for all its calls, not just the first.
  const calls = callsIn(diagram, box).map(({ name, layer }) =>
    name === layer ? `${name}#1` : name,
  );
  return layerValues.value?.worst(calls);
}

/** The layer that gives a group its value. */
export function worstMember(diagram: Diagram, group: Box): Box | undefined {
  const worst = valueAt(diagram, group);
  if (worst === undefined) return undefined;
  return callsIn(diagram, group).find(
    (member) => member.role === "layer" && Object.is(valueAt(diagram, member), worst),
  );
}

/** The most severe first. */
export function findingsIn(diagram: Diagram, box: Box): Finding[] {
  const byLayer = findingsByLayer.value;
  if (byLayer.size === 0) return [];
  const names = callsIn(diagram, box).flatMap(({ name, layer }) => [name, layer ?? name]);
  return [...new Set(names.flatMap((name) => byLayer.get(name) ?? []))].sort(bySeverity);
}
