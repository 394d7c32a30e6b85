/** A grid as coloured cells, steps across and rows down. */
import { useCallback } from "preact/hooks";
import type { StepAxis } from "../lib/axis";
import { type ColorScale, NAN_RGB, type Rgb } from "../lib/colors";
import { type Grid, NON_FINITE, rowCount, rowMedian, SKIPPED } from "../lib/grid";
import { Raster } from "../lib/raster";
import { Plot, type PlotProps } from "./Plot";

const SKIPPED_RGB: Rgb = [150, 150, 150];

// A single NaN has to catch the eye.
const LEAST_NAN_PIXELS = 3;

/** Fills the canvas from a raster of its pixels. With few `rows`, it is only that high, and quicker. */
export function paintRaster(
  context: CanvasRenderingContext2D,
  fill: (raster: Raster) => void,
  rows = Number.POSITIVE_INFINITY,
) {
  const { width, height } = context.canvas;
  const raster = new Raster(width, Math.max(1, Math.min(rows, height)));
  fill(raster);
  const flat = new OffscreenCanvas(raster.width, raster.height);
  flat.getContext("2d")?.putImageData(new ImageData(raster.pixels, raster.width), 0, 0);
  context.save();
  context.resetTransform();
  context.imageSmoothingEnabled = false;
  context.drawImage(flat, 0, 0, width, height);
  context.restore();
}

function fillCells(raster: Raster, height: number, { data, rows, x, scale }: Cells) {
  const { first, last, low, high = low, marks } = data.arrays;
  const spans = (pixels: number) => ({
    across: Array.from(first, (step, column) => {
      const [start, end] = [x.position(step), x.position(last[column] as number)];
      if (end < 0 || start > 1) return null;
      return Raster.span(start - x.slot / 2, end + x.slot / 2, raster.width, pixels);
    }),
    down: rows.map((_, at) => {
      const lines = Math.max(1, Math.round((pixels * raster.height) / height));
      return Raster.span(at / rows.length, (at + 1) / rows.length, raster.height, lines);
    }),
  });
  const [plain, wide] = [spans(1), spans(Math.round(LEAST_NAN_PIXELS * devicePixelRatio))];
  const [stride, log] = [rowCount(data), scale.type === "log"];
  rows.forEach((row, shown) => {
    const median = rowMedian(data, row);
    const usual = scale.position(median) || 0;
    for (let column = 0, at = row; column < first.length; column++, at += stride) {
      const mark = marks[at] as number;
      const { across, down } = mark & NON_FINITE ? wide : plain;
      const columns = across[column];
      const lines = down[shown];
      if (!columns || !lines) continue;
      const lowest = low[at] as number;
      const highest = high[at] as number;
      if (mark & NON_FINITE) raster.fill(columns, lines, NAN_RGB, 2);
      else if (!Number.isNaN(lowest)) {
        const dips = log ? median / lowest > highest / median : median - lowest > highest - median;
        const position = scale.position(dips ? lowest : highest);
        raster.fill(columns, lines, scale.ramp(position), Math.abs(position - usual));
      } else if (mark & SKIPPED) raster.fill(columns, lines, SKIPPED_RGB, 0);
    }
  });
}

interface Cells {
  data: Grid;
  /** The grid's rows to show. */
  rows: number[];
  x: StepAxis;
  scale: ColorScale;
}

export function GridMap(props: Cells & Omit<PlotProps, "paint" | "grid">) {
  const { data, rows, x, scale } = props;
  const paint = useCallback<PlotProps["paint"]>(
    (context) =>
      paintRaster(
        context,
        (raster) => fillCells(raster, context.canvas.height, { data, rows, x, scale }),
        rows.length,
      ),
    [data, rows, x, scale],
  );
  return <Plot {...props} paint={paint} />;
}
