/** SVG paths for the lines between boxes. */
import type { Point } from "./level";

const CORNER = 7;
const ARROW = 6;

const text = ([x, y]: Point) => `${+x.toFixed(1)} ${+y.toFixed(1)}`;
const same = (a: number, b: number) => Math.abs(a - b) < 0.01;

function distinct(points: Point[]): Point[] {
  return points.filter(([x, y], index) => {
    const before = points[index - 1];
    return !before || !same(before[0], x) || !same(before[1], y);
  });
}

/** A point `length` from `from` on the way to `to`, but no further than half way. */
function towards(from: Point, to: Point, length: number): Point {
  const share = Math.min(0.5, length / Math.hypot(to[0] - from[0], to[1] - from[1]));
  return [from[0] + (to[0] - from[0]) * share, from[1] + (to[1] - from[1]) * share];
}

/** Right angles are rounded, and a slanted stretch becomes an S that starts and ends upright. */
export function linePath(route: Point[]): string {
  const points = distinct(route);
  return points
    .map((point, index) => {
      const [before, after] = [points[index - 1], points[index + 1]];
      if (!before) return `M${text(point)}`;
      if (!same(before[0], point[0]) && !same(before[1], point[1])) {
        // Straight for the last bit, so that an arrowhead sits square on the line.
        const end = point[1] - Math.sign(point[1] - before[1]) * (after ? 0 : ARROW);
        const middle = (before[1] + end) / 2;
        const curve = [before[0], point[0]].map((x) => text([x, middle])).join(" ");
        return `C${curve} ${text([point[0], end])}L${text(point)}`;
      }
      if (!after || same(before[1], point[1]) === same(point[1], after[1]))
        return `L${text(point)}`;
      const [into, out] = [towards(point, before, CORNER), towards(point, after, CORNER)];
      return `L${text(into)}Q${text(point)} ${text(out)}`;
    })
    .join("");
}

export function arrowPath(route: Point[]): string {
  const [before, tip] = distinct(route).slice(-2);
  if (!before || !tip) return "";
  const back = tip[1] > before[1] ? -ARROW : ARROW;
  return `M${text(tip)}l-3.5 ${back}h7z`;
}
