export const CHART_FONT = '11px Roboto, "Helvetica Neue", Arial, sans-serif';

/** Clears `canvas`, sizes it for the screen's density, and gives a context in CSS pixels. */
export function freshContext(canvas: HTMLCanvasElement, width: number, height: number) {
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  canvas.style.width = `${width}px`;
  canvas.style.height = `${height}px`;
  const context = canvas.getContext("2d") as CanvasRenderingContext2D;
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = CHART_FONT;
  return context;
}
