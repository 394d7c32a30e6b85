/** Our part of TensorBoard's URL fragment: `#layerlens&p.layerlens.run=a&p.layerlens.step=3`. */

const PREFIX = "p.layerlens.";

export function readHash(hash: string): Map<string, string> {
  const entries = [...new URLSearchParams(hash.replace(/^#/, ""))];
  const ours = entries.filter(([key]) => key.startsWith(PREFIX));
  return new Map(ours.map(([key, value]) => [key.slice(PREFIX.length), value]));
}

/** `hash` with our entries replaced by `values`, and all else untouched. */
export function writeHash(hash: string, values: ReadonlyMap<string, string>): string {
  const others = hash
    .replace(/^#/, "")
    .split("&")
    .filter((part) => part && !part.startsWith(PREFIX));
  // URLSearchParams, unlike encodeURIComponent, accepts broken Unicode; TensorBoard needs %20.
  const ours = new URLSearchParams([...values].map(([key, value]) => [PREFIX + key, value]));
  return `#${[...others, ours.toString().replaceAll("+", "%20")].filter(Boolean).join("&")}`;
}
