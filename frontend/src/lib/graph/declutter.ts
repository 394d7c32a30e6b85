/** Chooses the edges of a level that are drawn: all of them, unless that would be a hairball. */
import { append } from "./diagram";
import type { Level, LevelEdge } from "./level";

const MOST_EDGES_AT_A_NODE = 12;

/** The indexes of the edges to draw. */
export function declutter({ members, entries, exits, edges }: Level): number[] {
  const budget = 2 * (members.length + entries + exits) + 8;
  const kept = new Set(edges.keys());
  const at = (index: number) => edges[index] as LevelEdge;
  const leaving = new Map<number, number[]>();
  for (const index of kept) append(leaving, at(index).from, index);

  const hasDetour = (index: number) => {
    const reached = new Set([at(index).from]);
    for (const node of reached) {
      for (const other of leaving.get(node) ?? []) {
        if (other !== index && kept.has(other)) reached.add(at(other).to);
      }
      if (reached.has(at(index).to)) return true;
    }
    return false;
  };
  const hubEdges = () => {
    const ends = new Map<number, number[]>();
    for (const index of kept) {
      append(ends, at(index).from, index);
      append(ends, -1 - at(index).to, index);
    }
    return [...ends.values()].filter((own) => own.length > MOST_EDGES_AT_A_NODE).flat();
  };

  // Skips go first: a path that stays still shows that the two are connected.
  const span = (index: number) => Math.abs(at(index).to - at(index).from);
  const suspects = kept.size > budget ? [...kept] : hubEdges();
  for (const index of suspects.sort((a, b) => span(b) - span(a))) {
    if (hasDetour(index)) kept.delete(index);
  }
  for (const index of hubEdges()) kept.delete(index);
  return [...kept].slice(0, budget);
}
