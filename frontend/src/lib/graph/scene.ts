/** From a diagram and its open groups to rectangles and lines. Each group is laid out alone. */
import { append, type Box, type Diagram, holds, type Link } from "./diagram";
import { boxSize, HEADER, headerWidth } from "./labels";
import type { Level, LevelEdge, LevelLayout, Point, Size } from "./level";

export interface Rect {
  x: number;
  y: number;
  width: number;
  height: number;
}

export interface Placed extends Rect {
  box: Box;
  open: boolean;
}

export interface Wire {
  points: Point[];
  /** What it carries, between boxes that are drawn. */
  flows: Link[];
  /** False where the line goes on inside or outside an open group. */
  starts: boolean;
  ends: boolean;
}

export interface Scene {
  diagram: Diagram;
  bounds: Rect;
  /** Groups come before their members. */
  placed: Map<Box, Placed>;
  wires: Wire[];
  /** Flows that are left out, or cut short at a group's border, to keep the picture readable. */
  hidden: Set<Link>;
}

export type LayOut = (level: Level) => Promise<LevelLayout>;

const PADDING = 12;
const MOST_PORTS = 6;
const MOST_LINES_FROM_PORTS = 12;

/** An open group, laid out around its own top left corner. */
interface Piece {
  size: Size;
  placed: Placed[];
  wires: Wire[];
  /** By the source of the flow: the x at which it crosses the top or bottom border. */
  entries: Map<Box, number>;
  exits: Map<Box, number>;
}

interface Job {
  diagram: Diagram;
  open: ReadonlySet<string>;
  frame: Size;
  layOut: LayOut;
  hidden: Set<Link>;
}

export async function buildScene(
  diagram: Diagram,
  open: ReadonlySet<string>,
  frame: Size,
  layOut: LayOut,
): Promise<Scene> {
  const job = { diagram, open, frame, layOut, hidden: new Set<Link>() };
  const { size, placed, wires } = await arrange(diagram.root, visibleFlows(diagram, open), job);
  return {
    diagram,
    bounds: { x: 0, y: 0, width: size[0], height: size[1] },
    placed: new Map(placed.map((each) => [each.box, each])),
    wires,
    hidden: job.hidden,
  };
}

/** The links, moved up to the closed groups that hide their ends. */
function visibleFlows(diagram: Diagram, open: ReadonlySet<string>): Link[] {
  const shownAs: Box[] = [];
  for (const box of diagram.boxes) {
    const outer = shownAs[box.parent?.index ?? -1];
    shownAs.push(outer && !open.has(outer.name) ? outer : box);
  }
  const flows = new Map<number, Link>();
  for (const link of diagram.links) {
    const [source, target] = [shownAs[link.source.index], shownAs[link.target.index]] as [Box, Box];
    // Orderings across groups are TensorFlow's bookkeeping, and would tie everything together.
    if (source === target || (link.control && link.source.parent !== link.target.parent)) continue;
    const key = source.index * diagram.boxes.length + target.index;
    const flow = flows.get(key);
    if (!flow) flows.set(key, { ...link, source, target });
    else if (flow.shape !== link.shape) flow.shape = "";
  }
  return [...flows.values()];
}

/** `flows` are those with an end in `group`. */
async function arrange(group: Box, all: Link[], job: Job): Promise<Piece> {
  const { children } = group;
  const memberOf = (box: Box) => children.findIndex((child) => holds(child, box));
  const [entering, leaving] = (["source", "target"] as const).map((outer) => {
    const crossing = all.filter((flow) => !holds(group, flow[outer]));
    const inner = outer === "source" ? "target" : "source";
    const lines = new Set(crossing.map((flow) => `${flow.source.index} ${memberOf(flow[inner])}`));
    if (sourcesOf(crossing).length <= MOST_PORTS && lines.size <= MOST_LINES_FROM_PORTS) {
      return crossing;
    }
    for (const flow of crossing) job.hidden.add(flow);
    return [];
  }) as [Link[], Link[]];
  const inside = all.filter((flow) => holds(group, flow.source) && holds(group, flow.target));
  const flows = [...entering, ...inside, ...leaving];

  const pieces = await Promise.all(
    children.map((child) => {
      if (child.role !== "group" || !job.open.has(child.name)) return null;
      const own = flows.filter((flow) => holds(child, flow.source) || holds(child, flow.target));
      return arrange(child, own, job);
    }),
  );

  const [entries, exits] = [sourcesOf(entering), sourcesOf(leaving)];
  const offset = (member: number, side: "entries" | "exits", source: Box) => {
    const piece = pieces[member];
    const x = piece?.[side].get(source);
    return piece && x !== undefined ? Math.round(x - piece.size[0] / 2) : null;
  };
  const bundles = new Map<string, Link[]>();
  for (const flow of flows) {
    let [from, to] = [memberOf(flow.source), memberOf(flow.target)];
    if (from === to) continue;
    if (from < 0) from = children.length + entries.indexOf(flow.source);
    if (to < 0) to = children.length + entries.length + exits.indexOf(flow.source);
    const [fromX, toX] = [offset(from, "exits", flow.source), offset(to, "entries", flow.source)];
    append(bundles, JSON.stringify({ from, to, fromX, toX } satisfies LevelEdge), flow);
  }
  const members = children.map((box, i) => pieces[i]?.size ?? boxSize(box, job.diagram.noun));
  const edges = [...bundles.keys()].map((key): LevelEdge => JSON.parse(key));
  const layout = await job.layOut({
    members,
    entries: entries.length,
    exits: exits.length,
    edges,
    frame: job.frame,
  });

  const [size, [left, top]] = framed(group, layout.size, entries.length > 0, exits.length > 0);
  const portsAt = (sources: Box[], first: number) =>
    new Map(
      sources.flatMap((source, index): [Box, number][] => {
        const place = layout.places.get(first + index);
        return place ? [[source, left + place[0]]] : [];
      }),
    );
  const piece: Piece = {
    size,
    placed: [],
    wires: [],
    entries: portsAt(entries, children.length),
    exits: portsAt(exits, children.length + entries.length),
  };
  [...bundles.values()].forEach((carried, index) => {
    const { from, to, fromX, toX } = edges[index] as LevelEdge;
    const points = layout.routes.get(index)?.map(([x, y]): Point => [x + left, y + top]);
    if (!points) {
      for (const flow of carried) job.hidden.add(flow);
      return;
    }
    const [fromPort, toPort] = [from >= children.length, to >= children.length];
    if (fromPort) points.unshift([(points[0] as Point)[0], 0]);
    if (toPort) points.push([(points.at(-1) as Point)[0], size[1]]);
    const [starts, ends] = [!fromPort && fromX === null, !toPort && toX === null];
    piece.wires.push({ points, flows: carried, starts, ends });
  });
  children.forEach((box, index) => {
    const [x, y] = layout.places.get(index) as Point;
    adopt(piece, box, [x + left, y + top], members[index] as Size, pieces[index] ?? null);
  });
  return piece;
}

const sourcesOf = (flows: Link[]) => [...new Set(flows.map((flow) => flow.source))];

/** The size of a group around its content, and where the content starts. */
function framed(group: Box, content: Size, hasEntries: boolean, hasExits: boolean): [Size, Point] {
  if (!group.parent) return [content, [0, 0]];
  const width = Math.max(content[0] + 2 * PADDING, headerWidth(group));
  const top = HEADER + (hasEntries ? -4 : 6);
  const height = top + content[1] + (hasExits ? 2 : PADDING);
  return [
    [Math.ceil(width), Math.ceil(height)],
    [(width - content[0]) / 2, top],
  ];
}

function adopt(into: Piece, box: Box, [x, y]: Point, [width, height]: Size, inner: Piece | null) {
  into.placed.push({ box, x, y, width, height, open: inner !== null });
  for (const each of inner?.placed ?? []) {
    into.placed.push({ ...each, x: each.x + x, y: each.y + y });
  }
  for (const wire of inner?.wires ?? []) {
    into.wires.push({ ...wire, points: wire.points.map(([px, py]) => [px + x, py + y]) });
  }
}
