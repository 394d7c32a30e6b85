/** Searches in sorted numbers. */

/** The index of the last item that is at most `value`; −1 when all are larger. */
export function indexAtOrBefore(sorted: ArrayLike<number>, value: number): number {
  let [low, high] = [0, sorted.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if ((sorted[middle] as number) <= value) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}

/** The index of the item closest to `value`; −1 when there is none. */
export function nearestIndex(sorted: ArrayLike<number>, value: number): number {
  const before = indexAtOrBefore(sorted, value);
  const [below, above] = [sorted[before], sorted[before + 1]];
  if (above === undefined) return before;
  return below !== undefined && value - below <= above - value ? before : before + 1;
}
