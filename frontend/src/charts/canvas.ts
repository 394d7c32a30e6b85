export const CHART_FONT = '11px Roboto, "Helvetica Neue", Arial, sans-serif';

/** Clears `canvas`, sizes it for the screen's density, and gives a context in CSS pixels. */
export function freshContext(canvas: HTMLCanvasElement, width: number, height: number) {
  const [across, down] = [
    Math.round(width * devicePixelRatio),
    Math.round(height * devicePixelRatio),
  ];
  // Setting a size allocates anew and forces a layout, even when it stays the same.
  if (canvas.width !== across) canvas.width = across;
  if (canvas.height !== down) canvas.height = down;
  canvas.style.width = `${width}px`;
  canvas.style.height = `${height}px`;
  const context = canvas.getContext("2d") as CanvasRenderingContext2D;
  context.reset();
  context.scale(devicePixelRatio, devicePixelRatio);
  return context;
}
