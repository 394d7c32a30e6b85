/** Lays out one level: each connected piece alone, and then the pieces side by side. */
import { setInColumns } from "./columns";
import { declutter } from "./declutter";
import { append } from "./diagram";
import type { Level, LevelEdge, LevelLayout, Point, Size } from "./level";
import { rank } from "./rank";

const GAP = 22;

export function layoutLevel(level: Level): LevelLayout {
  const laidOut = pieces(level, declutter(level)).map(({ nodes, edges }) => {
    const [node] = nodes;
    const size = level.members[node ?? -1];
    if (node === undefined || !size || nodes.length > 1) {
      return setInColumns(rank(level, nodes, edges), level.frame);
    }
    return { size, places: new Map([[node, [0, 0] as Point]]), routes: new Map() };
  });
  return pack(laidOut, level);
}

/** The piece with the ports comes first, and holds them all. */
function pieces(level: Level, edges: number[]): { nodes: number[]; edges: number[] }[] {
  const firstPort = level.members.length;
  const neighbours = new Map<number, number[]>();
  const at = (index: number) => level.edges[index] as LevelEdge;
  for (const { from, to } of edges.map(at)) {
    append(neighbours, from, to);
    append(neighbours, to, from);
  }
  const ports = [...neighbours.keys()].filter((node) => node >= firstPort);
  const seen = new Set<number>();
  const found = [];
  for (const starts of [ports, ...level.members.map((_, node) => [node])]) {
    const nodes = new Set(starts.filter((node) => !seen.has(node)));
    for (const node of nodes) {
      seen.add(node);
      for (const other of neighbours.get(node) ?? []) nodes.add(other);
    }
    if (nodes.size === 0) continue;
    const own = edges.filter((index) => nodes.has(at(index).from));
    found.push({ nodes: [...nodes].sort((a, b) => a - b), edges: own });
  }
  return found;
}

/** In columns, aiming at the shape of the frame. Ports need their column to themselves. */
function pack(all: LevelLayout[], { frame, members, entries }: Level): LevelLayout {
  const area = all.reduce((sum, { size }) => sum + (size[0] + GAP) * (size[1] + GAP), 0);
  const tallest = Math.max(0, ...all.map(({ size }) => size[1]));
  const limit = Math.max(tallest, 1.15 * Math.sqrt((area * frame[1]) / frame[0]));
  const size: Size = [0, 0];
  const packed: LevelLayout = { size, places: new Map(), routes: new Map() };
  const hasPorts = ({ places }: LevelLayout) => [...places.keys()].some((n) => n >= members.length);
  const precedence = (piece: LevelLayout) => (hasPorts(piece) ? Number.MAX_VALUE : piece.size[1]);
  let [x, y] = [0, 0];
  for (const piece of all.toSorted((a, b) => precedence(b) - precedence(a))) {
    if (y > 0 && y + piece.size[1] > limit) [x, y] = [size[0] + GAP, 0];
    const moved = ([px, py]: Point): Point => [px + x, py + y];
    for (const [node, place] of piece.places) packed.places.set(node, moved(place));
    for (const [edge, route] of piece.routes) packed.routes.set(edge, route.map(moved));
    size[0] = Math.max(size[0], x + piece.size[0]);
    size[1] = Math.max(size[1], y + piece.size[1]);
    y = hasPorts(piece) ? Number.POSITIVE_INFINITY : y + piece.size[1] + GAP;
  }
  for (const [node, place] of packed.places) {
    if (node >= members.length + entries) place[1] = size[1];
  }
  return packed;
}
