import { type Cell, NON_FINITE } from "../lib/grid";

const [WIDTH, HEIGHT] = [44, 14];

interface Props {
  cells: Cell[];
  /** Where a value lies between the bottom (0) and the top (1). */
  position(value: number): number;
}

export function Sparkline({ cells, position }: Props) {
  const columns = new Map<number, { low: number; high: number }>();
  const broken = new Set<number>();
  cells.forEach(({ low, high, marks }, index) => {
    const x = 1 + Math.round((index / Math.max(1, cells.length - 1)) * (WIDTH - 2));
    const seen = columns.get(x) ?? { low, high };
    if (marks & NON_FINITE) broken.add(x);
    else if (!Number.isNaN(low)) {
      columns.set(x, { low: Math.min(low, seen.low), high: Math.max(high, seen.high) });
    }
  });
  const y = (value: number) => (HEIGHT - 1 - position(value) * (HEIGHT - 2)).toFixed(1);
  const points = [...columns].map(([x, { low, high }]) => `${x},${y(low)} ${x},${y(high)}`);
  return (
    <svg class="sparkline" width={WIDTH} height={HEIGHT} aria-hidden="true">
      <polyline points={points.join(" ")} />
      <path class="broken" d={[...broken].map((x) => `M${x},3V${HEIGHT - 3}`).join("")} />
    </svg>
  );
}
