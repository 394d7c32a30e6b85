/** Numbers as people read them. */

const COUNT = new Intl.NumberFormat("en-US");
const COMPACT = new Intl.NumberFormat("en-US", {
  notation: "compact",
  maximumSignificantDigits: 3,
});

const withMinus = (text: string) => text.replaceAll("-", "−");

/** `digits` significant digits; an exponent only where plain notation would be long. */
export function formatNumber(value: number | null | undefined, digits = 3): string {
  if (value === null || value === undefined) return "–";
  if (Number.isNaN(value)) return "NaN";
  if (!Number.isFinite(value)) return value > 0 ? "∞" : "−∞";
  if (value === 0) return "0";
  const size = Math.abs(value);
  if (size < 1e-3 || size >= 1e5) {
    const [mantissa, exponent] = value.toExponential(digits - 1).split("e");
    return withMinus(`${Number(mantissa)}e${Number(exponent)}`);
  }
  const rounded = size >= 10 ** (digits - 1) ? Math.round(value) : value.toPrecision(digits);
  return withMinus(String(Number(rounded)));
}

/** A whole number with separators: 1,234,567. */
export function formatCount(count: number): string {
  return withMinus(COUNT.format(count));
}

/** A whole number, shortened: 1.23M. */
export function formatCompact(count: number): string {
  return COMPACT.format(count);
}

/** A fraction as a percentage that never rounds "some" to none, or "most" to all. */
export function formatShare(share: number): string {
  if (!Number.isFinite(share)) return formatNumber(share);
  if (share > 0 && share < 0.001) return "<0.1%";
  if (share < 1 && share > 0.999) return ">99.9%";
  return `${formatNumber(share * 100)}%`;
}

export function formatBytes(bytes: number): string {
  const units = ["B", "KB", "MB", "GB", "TB"];
  const power = Math.min(units.length - 1, Math.floor(Math.log10(Math.max(1, bytes)) / 3));
  return `${formatNumber(bytes / 1000 ** power)} ${units[power]}`;
}

export type Shape = readonly (number | null)[];

/** 32 × 8 × 8, with ? for an unknown size. */
export function formatShape(shape: Shape): string {
  return shape.length === 0 ? "scalar" : shape.map((size) => size ?? "?").join(" × ");
}

/** "1 layer", "2 layers". */
export function plural(count: number, noun: string): string {
  return `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** "step 5", or "steps 5–8". */
export function formatSteps(first: number, last: number): string {
  return first === last
    ? `step ${formatCount(first)}`
    : `steps ${formatCount(first)}–${formatCount(last)}`;
}
