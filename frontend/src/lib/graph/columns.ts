/** Sets rows on the page. A deep network continues in a next column, as text in a newspaper does. */
import { HOOK, type LevelLayout, type Point, type Ranked, type Size } from "./level";

const ROW_GAP = 26;
const PORT_GAP = 16;
const LANE = 7;
const MARGIN = 18;
const MOST_LANES = 4;
/** A further column has to make the picture this much larger on screen. */
const COLUMN_COST = 0.93;

interface Row {
  height: number;
  gapAbove: number;
  left: number;
  right: number;
  /** The x, in the row above, of each line that comes down from there. */
  lanes: number[];
}

interface Column {
  start: number;
  end: number;
  left: number;
  right: number;
  height: number;
}

export function setInColumns(ranked: Ranked, frame: Size): LevelLayout {
  const rows = measure(ranked);
  const columns = bestColumns(rows, frame);
  const size = sizeOf(columns, rows);
  const lead = columns.length > 1 ? MARGIN + LANE : 0;

  const spots: { shift: number; top: number; bottom: number; column: Column }[] = [];
  let x = 0;
  for (const column of columns) {
    let y = lead;
    for (const [index, row] of rows.slice(column.start, column.end).entries()) {
      if (index > 0) y += row.gapAbove;
      spots.push({ shift: x - column.left, top: y, bottom: y + row.height, column });
      y += row.height;
    }
    x += column.right - column.left + gutter(rows[column.end]);
  }
  const spot = (row: number) => spots[row] as (typeof spots)[number];

  const places = new Map<number, Point>();
  const heights: Map<number, number>[] = ranked.rows.map(() => new Map());
  ranked.rows.forEach((nodes, row) => {
    for (const { node, x: centre, size: own } of nodes) {
      const isPort = own[1] === 0;
      const y = isPort ? (row === 0 ? 0 : size[1]) : spot(row).top;
      places.set(node, [centre + spot(row).shift - (isPort ? 0 : own[0] / 2), y]);
      heights[row]?.set(node, own[1]);
    }
  });

  const routes = new Map<number, Point[]>();
  for (const { edge, row: first, xs, hooks, ends } of ranked.tracks) {
    const [upper, lower] = ends.map((node) => places.get(node) as Point) as [Point, Point];
    const points: Point[] = [];
    xs.forEach((own, index) => {
      const row = first + index;
      const { shift, top, bottom, column } = spot(row);
      if (index > 0 && column.start === row) {
        const { lanes } = rows[row] as Row;
        const above = xs[index - 1] as number;
        const lane = lanes.indexOf(above);
        const before = spot(row - 1);
        const low = before.bottom + MARGIN + LANE * (lanes.length - 1 - lane);
        const side = before.shift + before.column.right + MARGIN + LANE * (lanes.length - 1 - lane);
        const high = top - MARGIN - (LANE * lane) / Math.max(1, lanes.length - 1);
        points.push([above + before.shift, low], [side, low], [side, high], [own + shift, high]);
      }
      const x = own + shift;
      if (index === 0) points.push([x, upper[1] + (heights[row]?.get(ends[0]) ?? 0)], [x, bottom]);
      else points.push([x, top], [x, index === xs.length - 1 ? lower[1] : bottom]);
    });
    if (hooks) {
      const last = first + xs.length - 1;
      const bottom = lower[1] + (heights[last]?.get(ends[1]) ?? 0);
      const hook = (row: number, x: number, y: number, out: number): Point[] => [
        [x + spot(row).shift, y],
        [x + spot(row).shift, y + out],
        [(xs[row - first] as number) + spot(row).shift, y + out],
      ];
      points.unshift(...hook(first, hooks[0], upper[1], -HOOK));
      points.push(...hook(last, hooks[1], bottom, HOOK).reverse());
      points.reverse();
    }
    routes.set(edge, points);
  }
  return { size, places, routes };
}

function measure({ rows: nodes, tracks }: Ranked): Row[] {
  const rows = nodes.map(
    (own): Row => ({
      height: Math.max(...own.map(({ size }) => size[1])),
      gapAbove: ROW_GAP,
      left: Math.min(...own.map(({ x, size }) => x - size[0] / 2)),
      right: Math.max(...own.map(({ x, size }) => x + size[0] / 2)),
      lanes: [],
    }),
  );
  const sideways = rows.map(() => 0);
  for (const { row: first, xs } of tracks) {
    xs.forEach((x, index) => {
      const row = rows[first + index] as Row;
      row.left = Math.min(row.left, x);
      row.right = Math.max(row.right, x);
      const above = xs[index - 1];
      if (above === undefined) return;
      if (!row.lanes.includes(above)) row.lanes.push(above);
      sideways[first + index] = Math.max(sideways[first + index] ?? 0, Math.abs(x - above));
    });
  }
  rows.forEach((row, index) => {
    row.lanes.sort((a, b) => a - b);
    const isAtPort = row.height === 0 || rows[index - 1]?.height === 0;
    row.gapAbove = (isAtPort ? PORT_GAP : ROW_GAP) + Math.min(40, (sideways[index] ?? 0) / 14);
  });
  return rows;
}

function bestColumns(rows: Row[], [frameWidth, frameHeight]: Size): Column[] {
  const merit = (columns: Column[]) => {
    const [width, height] = sizeOf(columns, rows);
    const scale = Math.min(1, frameWidth / width, frameHeight / height);
    return scale * COLUMN_COST ** Math.log2(columns.length);
  };
  let best = fill(rows, Number.POSITIVE_INFINITY);
  for (let limit = best[0]?.height ?? 0; limit > frameHeight / 2; limit *= 0.96) {
    const candidate = fill(rows, limit);
    const isEvener = candidate.length === best.length && merit(candidate) === merit(best);
    if (merit(candidate) > merit(best) || isEvener) best = candidate;
  }
  return best;
}

/** Columns of at most `limit`, where the rows allow a break; one never parts ports from members. */
function fill(rows: Row[], limit: number): Column[] {
  const canBreakAt = (index: number) => {
    const [above, row] = [rows[index - 1] as Row, rows[index] as Row];
    return above.height > 0 && row.height > 0 && row.lanes.length <= MOST_LANES;
  };
  const column = (start: number, end: number): Column => {
    const own = rows.slice(start, end);
    return {
      start,
      end,
      left: Math.min(...own.map((row) => row.left)),
      right: Math.max(...own.map((row) => row.right)),
      height: own.reduce((sum, row, index) => sum + row.height + (index && row.gapAbove), 0),
    };
  };
  const columns: Column[] = [];
  let [start, lastBreak] = [0, 0];
  for (let index = 1; index < rows.length; index++) {
    if (canBreakAt(index)) lastBreak = index;
    if (lastBreak > start && column(start, index + 1).height > limit) {
      columns.push(column(start, lastBreak));
      start = lastBreak;
    }
  }
  return [...columns, column(start, rows.length)];
}

const gutter = (next: Row | undefined) => (next ? 2 * MARGIN + LANE * (next.lanes.length - 1) : 0);

function sizeOf(columns: Column[], rows: Row[]): Size {
  const width = columns.reduce((sum, c) => sum + c.right - c.left + gutter(rows[c.end]), 0);
  const below = (next?: Row) => (next ? MARGIN + LANE * next.lanes.length : 0);
  const height = Math.max(...columns.map((column) => column.height + below(rows[column.end])));
  return [width, height + (columns.length > 1 ? MARGIN + LANE : 0)];
}
