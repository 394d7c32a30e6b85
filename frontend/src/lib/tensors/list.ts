/** The lines of the list of tensors: searched, sorted, grouped by layer and folded. */
import { type AxisNames, type Index, sizeOf } from "./slicing";

export interface Row {
  key: string;
  name: string;
  layer: string;
  /** In a snapshot the tensor's kind; in a checkpoint its role. */
  kind: string;
  shape: Index;
  dtype: string;
  bytes: number;
  axes: AxisNames;
}

export type Stats = Record<
  "count" | "nan" | "inf" | "zero" | "min" | "max" | "mean" | "std",
  number
>;

export interface Change {
  status:
    | "same"
    | "reshaped"
    | "transposed"
    | "changed"
    | "other_shape"
    | "only_a"
    | "only_b"
    | "misplaced"
    | "unreadable";
  /** What became of a misplaced tensor, and why one is unreadable. */
  note?: string;
  key: string | null;
  reference: Row | null;
  difference: Record<"count" | "non_finite" | "largest" | "rms" | "relative", number> | null;
}

export interface Item {
  row: Row;
  stats?: Stats | null;
  error?: string | null;
  change?: Change;
}

export type Line =
  | { type: "tensor"; item: Item; label: string; nested: boolean }
  | { type: "layer"; label: string; size: number }
  | { type: "section"; kind: string; count: number; open: boolean };

export type Column = "name" | "size" | "spread" | "zeros" | "broken" | "change";

/** With no column, the order is the model's own. */
export interface Order {
  column: Column | null;
  descending: boolean;
}

export const brokenCount = ({ stats }: Item) => (stats ? stats.nan + stats.inf : undefined);

/** A tensor that is missing, misshapen or newly NaN has changed more than any other. */
function changeRank({ change }: Item): number | undefined {
  if (!change) return undefined;
  if (change.difference) {
    const { non_finite, relative } = change.difference;
    return non_finite ? Number.POSITIVE_INFINITY : Math.min(relative, Number.MAX_VALUE);
  }
  return /^(only|other)/.test(change.status) ? Number.POSITIVE_INFINITY : 0;
}

const RANKS: Record<Exclude<Column, "name">, (item: Item) => number | undefined> = {
  size: ({ row }) => sizeOf(row.shape),
  spread: ({ stats }) => stats?.std,
  zeros: ({ stats }) => (stats ? stats.zero / stats.count : undefined),
  broken: brokenCount,
  change: changeRank,
};

const NATURAL = new Intl.Collator("en", { numeric: true });

function sorted(items: Item[], { column, descending }: Order): Item[] {
  const sign = descending ? -1 : 1;
  if (column === null) return items;
  if (column === "name") {
    const compare = ({ row: a }: Item, { row: b }: Item) =>
      NATURAL.compare(a.layer, b.layer) || NATURAL.compare(a.name, b.name);
    return items.toSorted((a, b) => sign * compare(a, b));
  }
  const rank = (item: Item) => RANKS[column](item) ?? Number.NaN;
  const known = items.filter((item) => !Number.isNaN(rank(item)));
  known.sort((a, b) => sign * (Math.sign(rank(a) - rank(b)) || 0));
  return [...known, ...items.filter((item) => Number.isNaN(rank(item)))];
}

export function matching(items: readonly Item[], search: string): Item[] {
  const words = search.toLowerCase().split(/\s+/);
  return items.filter(({ row }) => {
    const text = `${row.name} ${row.key}`.toLowerCase();
    return words.every((word) => text.includes(word));
  });
}

export function groupBy(items: readonly Item[], by: "layer" | "kind"): Map<string, Item[]> {
  const groups = new Map<string, Item[]>();
  for (const item of items) {
    if (!groups.get(item.row[by])?.push(item)) groups.set(item.row[by], [item]);
  }
  return groups;
}

export const totalSize = (items: readonly Item[]) =>
  items.reduce((sum, { row }) => sum + sizeOf(row.shape), 0);

const flat = (item: Item): Line => ({ type: "tensor", item, label: item.row.name, nested: false });

/** Sorting by a number takes tensors out of their layers. */
export function tensorLines(items: Item[], order: Order): Line[] {
  const ordered = sorted(items, order);
  if (order.column && order.column !== "name") return ordered.map(flat);
  return [...groupBy(ordered, "layer")].flatMap(([layer, members]): Line[] => {
    if (!layer || members.some(({ row }) => row.name === layer)) return members.map(flat);
    const nested = (item: Item): Line => {
      return { type: "tensor", item, label: item.row.name.slice(layer.length + 1), nested: true };
    };
    const held = members.filter(({ change }) => change?.status !== "only_a");
    const size = totalSize(held.length > 0 ? held : members);
    return [{ type: "layer", label: layer, size }, ...members.map(nested)];
  });
}

/** A heading for each kind, followed by its tensors if it is open. */
export function sectionLines(
  items: Item[],
  order: Order,
  isOpen: (kind: string) => boolean,
): Line[] {
  return [...groupBy(items, "kind")].flatMap(([kind, members]): Line[] => [
    { type: "section", kind, count: members.length, open: isOpen(kind) },
    ...(isOpen(kind) ? sorted(members, order).map(flat) : []),
  ]);
}
