/** One number over steps, for a run and the run that it is compared with. */
import { useCallback, useMemo } from "preact/hooks";
import { logAxisWithZero, valueAxis } from "../lib/axis";
import { formatSteps } from "../lib/format";
import { type Cell, NON_FINITE, PRESENT } from "../lib/grid";
import { describeCell, type Fact, Facts } from "./Facts";
import { markNonFinite, type Point, strokeLine } from "./lines";
import { clamp, type PlotProps } from "./Plot";
import { type OverSteps, StepPlot } from "./StepPlot";

export interface Curve {
  name: string;
  cells: Cell[];
}

interface Props extends OverSteps, Pick<PlotProps, "gutter" | "yTitle" | "xTitle" | "onDrag"> {
  /** The run's own curve first. Memoise the list. */
  curves: Curve[];
  /** Whether a log axis suits these values; it is used when they span decades. */
  positive: boolean;
  format?: (value: number) => string;
}

const LOG_FROM_RATIO = 30;
const HEADROOM = 0.05;

function fitAxis(cells: Cell[], positive: boolean, format: Props["format"]) {
  const values = cells.flatMap(({ low, high }) => [low, high]).filter(Number.isFinite);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const least = Math.min(...values.filter((value) => value > 0));
  const log = positive && low >= 0 && high / least > LOG_FROM_RATIO;
  const tight = valueAxis(log ? least : low, high, { log });
  const [from, to] = [tight.valueAt(-HEADROOM), tight.valueAt(1 + HEADROOM)];
  const top = Math.min(to, Number.MAX_VALUE);
  if (log && low === 0) return logAxisWithZero(from, top);
  return valueAxis(low >= 0 ? Math.max(0, from) : from, top, { log, vertical: true, format });
}

export function Curves(props: Props) {
  const { curves, positive, format, steps, palette } = props;
  const shown = useMemo(() => {
    const visible = ({ first, last, marks }: Cell) =>
      marks & PRESENT && steps.position(last) > 0 && steps.position(first) < 1;
    return curves.map(({ name, cells }) => ({ name, cells: cells.filter(visible) }));
  }, [curves, steps]);
  const y = useMemo(
    () =>
      fitAxis(
        shown.flatMap((curve) => curve.cells),
        positive,
        format,
      ),
    [shown, positive, format],
  );
  const middle = ({ first, last }: Cell) => (steps.position(first) + steps.position(last)) / 2;

  const paint = useCallback<PlotProps["paint"]>(
    (context, width, height) => {
      for (const [index, { cells }] of [...shown.entries()].reverse()) {
        const broken = cells.filter(({ marks }) => marks & NON_FINITE);
        const spans = broken.map(
          ({ first, last }) =>
            [
              (steps.position(first) - steps.slot / 2) * width,
              (steps.position(last) + steps.slot / 2) * width,
            ] as const,
        );
        markNonFinite(context, spans, index === 0 ? height : 0, palette.nan);
        const points = cells.flatMap((cell) =>
          [...new Set([cell.high, cell.low])].map(
            (value): Point => [middle(cell) * width, clamp(y.position(value)) * (height - 2) + 1],
          ),
        );
        strokeLine(context, points, index === 0 ? palette.first : palette.second);
      }
    },
    [shown, y, palette],
  );

  const hover = (at: number) => {
    const distance = (cell: Cell) => Math.abs(middle(cell) - at);
    const nearest = shown.map(
      ({ cells }) => cells.toSorted((a, b) => distance(a) - distance(b))[0],
    );
    const own = nearest[0];
    if (!own) return null;
    const facts = nearest.flatMap((cell, index): Fact[] => {
      if (!cell) return [];
      const when = cell.first === own.first ? "" : ` (${formatSteps(cell.first, cell.last)})`;
      return [[shown[index]?.name ?? "", describeCell(cell, format) + when]];
    });
    const content = <Facts title={formatSteps(own.first, own.last)} facts={facts} />;
    return { box: { left: middle(own), right: middle(own) }, content };
  };

  return <StepPlot {...props} y={y} yGap={28} grid="y" paint={paint} hover={hover} />;
}
