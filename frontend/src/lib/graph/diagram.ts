/** A diagram as `graphs/diagram.py` sends it, and the questions that the view asks of one. */

export type Role = "group" | "layer" | "input" | "loss" | "op" | "variable";

interface BoxFields {
  name: string;
  label: string;
  role: Role;
  detail: string;
  layer: string | null;
  parameters: number;
  op: number | null;
  copies: number;
}

export interface DiagramColumns {
  parameters: number;
  boxes: { [K in keyof BoxFields]: BoxFields[K][] } & { parent: number[] };
  links: { source: number[]; target: number[]; shape: string[]; control: number[] };
}

export interface Box extends BoxFields {
  /** Members follow their group, so a group holds exactly the indexes from here to `end`. */
  index: number;
  end: number;
  parent: Box | null;
  children: Box[];
  /** How many layers or ops it stands for. */
  size: number;
}

export interface Link {
  source: Box;
  target: Box;
  shape: string;
  control: boolean;
}

export interface Diagram {
  root: Box;
  boxes: Box[];
  byName: Map<string, Box>;
  links: Link[];
  noun: "layer" | "op";
}

export function readDiagram({ boxes: columns, links, parameters }: DiagramColumns): Diagram {
  const box = (index: number): Box => ({
    name: columns.name[index] ?? "",
    label: columns.label[index] ?? "",
    role: columns.role[index] ?? "group",
    detail: columns.detail[index] ?? "",
    layer: columns.layer[index] ?? null,
    parameters: columns.parameters[index] ?? 0,
    op: columns.op[index] ?? null,
    copies: columns.copies[index] ?? 1,
    index,
    end: index + 1,
    parent: null,
    children: [],
    size: 0,
  });
  const root = { ...box(-1), parameters };
  const boxes = columns.name.map((_, index) => box(index));
  for (const child of boxes) {
    child.parent = boxes[columns.parent[child.index] ?? -1] ?? root;
    child.parent.children.push(child);
  }
  for (const child of boxes.toReversed()) {
    const parent = child.parent as Box;
    if (child.role === "layer" || child.op !== null) child.size = child.copies;
    parent.size += child.size;
    parent.end = Math.max(parent.end, child.end);
  }
  return {
    root,
    boxes,
    byName: new Map(boxes.map((each) => [each.name, each])),
    links: links.source.map((source, index) => ({
      source: boxes[source] as Box,
      target: boxes[links.target[index] as number] as Box,
      shape: links.shape[index] ?? "",
      control: links.control[index] === 1,
    })),
    noun: boxes.some((each) => each.op !== null) ? "op" : "layer",
  };
}

export const holds = (group: Box, box: Box): boolean =>
  group.index <= box.index && box.index < group.end;

/** `box` and everything in it. */
export const contents = (diagram: Diagram, box: Box): Box[] =>
  diagram.boxes.slice(Math.max(0, box.index), box.end);

/** The groups around `box`, outermost first. */
export function groupsAround(box: Box): Box[] {
  return box.parent?.parent ? [...groupsAround(box.parent), box.parent] : [];
}

/** The boxes that are drawn when the groups named in `open` are. */
export function visibleBoxes(group: Box, open: ReadonlySet<string>): Box[] {
  return group.children.flatMap((box) =>
    open.has(box.name) ? [box, ...visibleBoxes(box, open)] : [box],
  );
}

const COMFORTABLE = 40;
const TOO_FEW = 10;
const CROWDED = 80;

/**
 * The groups to open at first: whole depths, so that equal blocks look equal, while the picture
 * `fits`. A picture that would say next to nothing gets single groups too.
 */
export async function firstOpen(
  diagram: Diagram,
  fits: (open: Set<string>) => Promise<boolean>,
): Promise<Set<string>> {
  let open = new Set<string>();
  const count = (names: Set<string>) => visibleBoxes(diagram.root, names).length;
  const tryOpening = async (groups: Box[]) => {
    const more = new Set([...open, ...groups.map((group) => group.name)]);
    const isOnlyChoice = count(open) === open.size + 1;
    const most = count(open) < TOO_FEW ? CROWDED : COMFORTABLE;
    if (!isOnlyChoice && (count(more) > most || !(await fits(more)))) return false;
    open = more;
    return true;
  };
  for (let depth = diagram.root.children; depth.length > 0; ) {
    const groups = depth.filter((box) => box.role === "group" && box.detail !== "aside");
    if (groups.length > 0 && !(await tryOpening(groups)) && groups.length > 1) {
      for (const group of groups) if (count(open) < TOO_FEW) await tryOpening([group]);
    }
    depth = groups.flatMap((group) => (open.has(group.name) ? group.children : []));
  }
  return open;
}

/** A box's class or type; the server's marks on parts of a step are not for showing. */
export const kindOf = ({ detail, role }: Box): string =>
  role === "group" && (detail === "part" || detail === "aside") ? "" : detail;

export interface Lineage {
  upstream: Set<Box>;
  downstream: Set<Box>;
}

/** All that feeds `box` and all that it feeds, with the groups that hold any of it. */
export function lineage(diagram: Diagram, box: Box): Lineage {
  const follow = (from: "source" | "target", to: "source" | "target") => {
    const next = new Map<Box, Box[]>();
    for (const link of diagram.links) {
      if (!link.control) append(next, link[from], link[to]);
    }
    const reached = new Set(contents(diagram, box));
    for (const each of reached) for (const other of next.get(each) ?? []) reached.add(other);
    for (const each of reached) if (each.parent) reached.add(each.parent);
    return reached;
  };
  return { upstream: follow("target", "source"), downstream: follow("source", "target") };
}

/** The boxes whose name or class holds every word of `text`; an exact name comes first. */
export function search(diagram: Diagram, text: string): Box[] {
  const wanted = text.trim().toLowerCase();
  if (!wanted) return [];
  const words = wanted.split(/\s+/);
  const found = diagram.boxes.filter((box) => {
    const about = `${box.name} ${box.label} ${box.detail}`.toLowerCase();
    return !box.name.includes(" … ") && words.every((word) => about.includes(word));
  });
  const isExact = (box: Box) => [box.name, box.label].some((n) => n.toLowerCase() === wanted);
  return [...found.filter(isExact), ...found.filter((box) => !isExact(box))];
}

export function append<K, V>(lists: Map<K, V[]>, key: K, value: V): void {
  const list = lists.get(key);
  if (list) list.push(value);
  else lists.set(key, [value]);
}
