/** A grid as coloured cells, steps across and rows down. */
import { useCallback } from "preact/hooks";
import type { StepAxis } from "../lib/axis";
import { type ColorScale, NAN_RGB, type Rgb } from "../lib/colors";
import { type Grid, NON_FINITE, rowCount, rowMedian, SKIPPED } from "../lib/grid";
import { Raster } from "../lib/raster";
import { Plot, type PlotProps } from "./Plot";

export const SKIPPED_RGB: Rgb = [150, 150, 150];

// A single NaN has to catch the eye.
const LEAST_NAN_PIXELS = 3;

/** Fills the canvas from a raster of its size in device pixels. */
export function paintRaster(context: CanvasRenderingContext2D, fill: (raster: Raster) => void) {
  const raster = new Raster(context.canvas.width, context.canvas.height);
  fill(raster);
  context.putImageData(new ImageData(raster.pixels, raster.width), 0, 0);
}

function fillCells(raster: Raster, grid: Grid, rows: number[], x: StepAxis, scale: ColorScale) {
  const { first, last, low, high = low, marks } = grid.arrays;
  const spans = (least: number) => ({
    across: Array.from(first, (step, column) => {
      const [start, end] = [x.position(step), x.position(last[column] as number)];
      if (end < 0 || start > 1) return null;
      return Raster.span(start - x.slot / 2, end + x.slot / 2, raster.width, least);
    }),
    down: rows.map((_, at) =>
      Raster.span(at / rows.length, (at + 1) / rows.length, raster.height, least),
    ),
  });
  const [plain, wide] = [spans(1), spans(Math.round(LEAST_NAN_PIXELS * devicePixelRatio))];
  const stride = rowCount(grid);
  rows.forEach((row, shown) => {
    const usual = scale.position(rowMedian(grid, row)) || 0;
    for (let column = 0, at = row; column < first.length; column++, at += stride) {
      const mark = marks[at] as number;
      const { across, down } = mark & NON_FINITE ? wide : plain;
      const [columns, lines] = [across[column], down[shown]];
      if (!columns || !lines) continue;
      if (mark & NON_FINITE) raster.fill(columns, lines, NAN_RGB, 2);
      else if (!Number.isNaN(low[at])) {
        const lowest = scale.position(low[at] as number);
        const highest = high === low ? lowest : scale.position(high[at] as number);
        const odd = usual - lowest > highest - usual ? lowest : highest;
        raster.fill(columns, lines, scale.ramp(odd), Math.abs(odd - usual));
      } else if (mark & SKIPPED) raster.fill(columns, lines, SKIPPED_RGB, 0);
    }
  });
}

interface Props extends Omit<PlotProps, "paint" | "grid"> {
  data: Grid;
  /** The grid's rows to show. */
  rows: number[];
  x: StepAxis;
  scale: ColorScale;
}

export function GridMap({ data, rows, scale, ...plot }: Props) {
  const paint = useCallback<PlotProps["paint"]>(
    (context) => paintRaster(context, (raster) => fillCells(raster, data, rows, plot.x, scale)),
    [data, rows, plot.x, scale],
  );
  return <Plot {...plot} paint={paint} />;
}
