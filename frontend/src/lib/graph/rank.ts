/** Asks dagre for the rows of a connected piece, and for the order and x within each. */
import { Graph, layout } from "@dagrejs/dagre";
import { append } from "./diagram";
import { HOOK, type Level, type LevelEdge, type Ranked, type Size } from "./level";

const PORT: Size = [6, 0];
const RIGID = 1000;

export function rank(level: Level, nodes: number[], edges: number[]): Ranked {
  const sizeOf = (node: number) => level.members[node] ?? PORT;
  const edgeAt = (index: number) => level.edges[index] as LevelEdge;
  const graph = new Graph({ multigraph: true });
  graph.setGraph({ nodesep: 22, edgesep: 12, ranksep: 20 });
  // Heights are ours to apply: with all equal, dagre's points fall exactly on the rows.
  for (const node of nodes) graph.setNode(`n${node}`, { width: sizeOf(node)[0], height: 10 });
  for (const index of edges) {
    const { from, to } = edgeAt(index);
    graph.setEdge(`n${from}`, `n${to}`, { weight: 1 }, `e${index}`);
  }
  pinPorts(graph, level, nodes);
  layout(graph);

  const placed = (node: number) => graph.node(`n${node}`) as { x: number; y: number };
  const ys = [...new Set(nodes.map((node) => placed(node).y))].sort((a, b) => a - b);
  const rowOf = (node: number) => ys.indexOf(placed(node).y);
  const rows = ys.map((y) =>
    nodes
      .filter((node) => placed(node).y === y)
      .map((node) => ({ node, x: placed(node).x, size: sizeOf(node) })),
  );
  const tracks = edges.map((index): Ranked["tracks"][number] => {
    const { from, to, fromX, toX } = edgeAt(index);
    const points: { x: number; y: number }[] = graph.edge(`n${from}`, `n${to}`, `e${index}`).points;
    const upward = rowOf(from) > rowOf(to);
    const [row, last] = upward ? [rowOf(to), rowOf(from)] : [rowOf(from), rowOf(to)];
    const between = ys
      .slice(row + 1, last)
      .map((y) => points.find((point) => Math.abs(point.y - y) < 1)?.x ?? placed(from).x);
    const [start, end] = [placed(from).x + (fromX ?? 0), placed(to).x + (toX ?? 0)];
    if (!upward) {
      return { edge: index, row, xs: [start, ...between, end], ends: [from, to], hooks: null };
    }
    const beside = (node: number) => placed(node).x + sizeOf(node)[0] / 2 + HOOK;
    const xs = [beside(to), ...between, beside(from)];
    return { edge: index, row, xs, ends: [to, from], hooks: [end, start] };
  });
  spreadArrivals(level, tracks);
  return { rows, tracks };
}

/** Unseen nodes above and below hold the ports in the first and last row, by themselves. */
function pinPorts(graph: Graph, level: Level, nodes: number[]): void {
  const firstExit = level.members.length + level.entries;
  const members = nodes.filter((node) => node < level.members.length);
  const entries = nodes.filter((node) => node >= level.members.length && node < firstExit);
  const exits = nodes.filter((node) => node >= firstExit);
  const starts = members.filter((node) => !graph.inEdges(`n${node}`)?.length);
  const ends = members.filter((node) => !graph.outEdges(`n${node}`)?.length);
  if (entries.length > 0) {
    graph.setNode("top", { width: 0, height: 10 });
    for (const node of entries) graph.setEdge("top", `n${node}`, { weight: RIGID });
    for (const node of starts) graph.setEdge("top", `n${node}`, { weight: 0, minlen: 2 });
  }
  if (exits.length > 0) {
    graph.setNode("bottom", { width: 0, height: 10 });
    for (const node of exits) graph.setEdge(`n${node}`, "bottom", { weight: RIGID });
    for (const node of ends) graph.setEdge(`n${node}`, "bottom", { weight: 0, minlen: 2 });
  }
}

/** Edges that end at one box arrive side by side, in the order that they come from. */
function spreadArrivals(level: Level, tracks: Ranked["tracks"]): void {
  const arriving = new Map<number, number[][]>();
  for (const { edge, xs, hooks } of tracks) {
    const { to, toX } = level.edges[edge] as LevelEdge;
    if (toX === null && !hooks) append(arriving, to, xs);
  }
  for (const [node, all] of arriving) {
    const pitch = Math.min(24, ((level.members[node]?.[0] ?? 0) * 0.8) / all.length);
    all.sort((a, b) => (a.at(-2) as number) - (b.at(-2) as number));
    all.forEach((xs, index) => {
      xs[xs.length - 1] = (xs.at(-1) as number) + (index - (all.length - 1) / 2) * pitch;
    });
  }
}
