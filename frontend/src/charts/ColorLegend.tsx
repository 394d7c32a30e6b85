import { type ColorScale, cssColor, NAN_RGB } from "../lib/colors";
import { formatNumber } from "../lib/format";

interface Props {
  scale: ColorScale;
  format?: (value: number) => string;
}

/** A scale's ramp between its two ends, and the colour of NaN. */
export function ColorLegend({ scale, format = formatNumber }: Props) {
  const stops = Array.from({ length: 17 }, (_, index) => cssColor(scale.ramp(index / 16)));
  return (
    <span class="legend">
      <span>{format(scale.low)}</span>
      <span class="legend-ramp" style={{ background: `linear-gradient(90deg,${stops})` }} />
      <span>{format(scale.high)}</span>
      {scale.type === "log" && <span>(log)</span>}
      <span class="swatch" style={{ background: cssColor(NAN_RGB) }} />
      <span>NaN or ∞</span>
    </span>
  );
}
