/** A tile's values as text. */
import { formatNumber } from "../format";

export type Values = ArrayLike<number> | ArrayLike<bigint>;

export interface Tile {
  values: Values;
  /** Of strings and complex numbers. */
  text?: string[];
  /** Of a change: the two values that were subtracted. */
  before?: Values;
  after?: Values;
}

const isFloat = (values: Values) =>
  values instanceof Float32Array || values instanceof Float64Array;

/** The fewest digits that give this very value back, spelled as a program would read it. */
export function exactText(values: Values, offset: number): string {
  const value = values[offset];
  if (Object.is(value, -0)) return "-0";
  if (!(values instanceof Float32Array) || !Number.isFinite(value)) return String(value);
  for (let digits = 1; ; digits++) {
    const short = Number(Number(value).toPrecision(digits));
    if (Math.fround(short) === value) return String(short);
  }
}

export const fullText = (tile: Tile, offset: number) =>
  tile.text?.[offset] ?? exactText(tile.values, offset);

/** Short enough for a cell, with a fixed number of digits so that a column lines up. */
export function cellText(tile: Tile, offset: number): string {
  if (tile.text || !isFloat(tile.values)) return fullText(tile, offset);
  const value = Number(tile.values[offset]);
  const size = Math.abs(value);
  if (size < 1e-3 || size >= 1e3 || Number.isNaN(value)) return formatNumber(value, 3);
  return value.toFixed(size < 10 ? 4 : 2).replace("-", "−");
}

/** Tab-separated, for a spreadsheet, which must not take a stored string for a formula. */
export function asTable(tile: Tile, offsets: readonly (readonly number[])[]): string {
  const cell = (offset: number) => {
    const text = fullText(tile, offset).replace(/[\t\r\n]/g, " ");
    return tile.text && /^\s*[=+\-@"]/.test(text) ? `'${text}` : text;
  };
  return offsets.map((row) => row.map(cell).join("\t")).join("\n");
}
