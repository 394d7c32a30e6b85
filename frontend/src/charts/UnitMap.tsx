/** Units down, steps across: which units fell silent or saturated, and when. */
import { useCallback, useMemo } from "preact/hooks";
import { rowAxis, slotAt } from "../lib/axis";
import { cssColor, type Rgb } from "../lib/colors";
import { formatShare, formatSteps } from "../lib/format";
import { Raster } from "../lib/raster";
import { columnAt } from "../lib/timeline";
import { rowsByTrouble, type UnitTimeline, unitAt } from "../lib/units";
import { Facts } from "./Facts";
import { paintRaster } from "./GridMap";
import type { PlotProps } from "./Plot";
import { type OverSteps, StepPlot } from "./StepPlot";

const STATES = { silent: [213, 62, 20], saturated: [30, 125, 220] } satisfies Record<string, Rgb>;

function grey(active: number, dark: boolean): Rgb {
  const level = dark ? 62 + 70 * active : 242 - 70 * active;
  return [level, level, level];
}

export function UnitLegend({ dark }: { dark: boolean }) {
  const ramp = `linear-gradient(90deg,${[0, 1].map((active) => cssColor(grey(active, dark)))})`;
  return (
    <span class="legend">
      <span class="swatch" style={{ background: cssColor(STATES.silent) }} />
      all zero
      <span class="swatch" style={{ background: cssColor(STATES.saturated) }} />
      saturated
      <span class="swatch" style={{ background: ramp, width: "32px" }} />
      rarely to always active
    </span>
  );
}

interface Props extends OverSteps, Pick<PlotProps, "onDrag"> {
  units: UnitTimeline;
  dark: boolean;
}

export function UnitMap(props: Props) {
  const { units, dark, steps } = props;
  const { first, last } = units.arrays;
  const rows = useMemo(() => rowsByTrouble(units), [units]);
  const y = useMemo(() => {
    const column = units.arrays.units.findLastIndex(Boolean);
    return rowAxis(rows.map((row) => String(unitAt(units, row, column)?.first ?? "")));
  }, [rows]);
  const span = (column: number) => ({
    left: steps.position(first[column] as number) - steps.slot / 2,
    right: steps.position(last[column] as number) + steps.slot / 2,
  });

  const paint = useCallback<PlotProps["paint"]>(
    (context) =>
      paintRaster(
        context,
        (raster) => {
          for (const column of first.keys()) {
            const { left, right } = span(column);
            if (right <= 0 || left >= 1) continue;
            const across = Raster.span(left, right, raster.width);
            rows.forEach((row, slot) => {
              const unit = unitAt(units, row, column);
              if (!unit) return;
              const down = Raster.span(slot / rows.length, (slot + 1) / rows.length, raster.height);
              raster.fill(
                across,
                down,
                unit.state ? STATES[unit.state] : grey(unit.active, dark),
                unit.state ? 1 : 0,
              );
            });
          }
        },
        rows.length,
      ),
    [rows, steps, dark],
  );

  const hover = (across: number, down: number) => {
    const [slot, column] = [slotAt(down, rows.length), columnAt(units, steps.stepAt(across))];
    const unit = unitAt(units, rows[slot] as number, column);
    if (!unit) return null;
    const at = units.arrays.step[column] as number;
    const which =
      unit.first === unit.last ? `unit ${unit.first}` : `worst of units ${unit.first}–${unit.last}`;
    const facts = [
      ["not zero", formatShare(unit.active)],
      ["near 0 or ±1", formatShare(unit.saturated)],
    ] as const;
    return {
      box: { ...span(column), top: slot / rows.length, bottom: (slot + 1) / rows.length },
      content: <Facts title={`${which}, ${formatSteps(at, at)}`} facts={facts} />,
    };
  };

  return (
    <StepPlot
      {...props}
      y={y}
      xTitle="step"
      yTitle="unit, most troubled first"
      yGap={20}
      paint={paint}
      hover={hover}
    />
  );
}
