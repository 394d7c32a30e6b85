import { ColorLegend } from "../../charts/ColorLegend";
import { Notice } from "../../charts/controls";
import { colored, heatmap, profile } from "../../state/health";
import { Findings } from "../Findings";
import { MetricPicker } from "../MetricPicker";
import { ZoomReset } from "../overSteps";
import { ComparisonSummary } from "./ComparisonSummary";
import { MetricMap } from "./MetricMap";
import { TrainingCurve } from "./TrainingCurve";
import "./overview.css";

/** Pixels for the names of the heatmap's rows. The loss leaves the same, to share its steps. */
function gutterFor(names: readonly string[]): number {
  const longest = names.reduce((most, name) => Math.max(most, name.length), 0);
  return Math.min(190, Math.max(64, 24 + longest * 6));
}

export function OverviewView() {
  const shown = colored.value;
  const gutter = gutterFor(shown?.data.head.names ?? []);
  return (
    <div class="overview" aria-busy={heatmap.value.loading || profile.value.loading}>
      <Findings />
      <ComparisonSummary />
      <div class="toolbar">
        <MetricPicker />
        {shown && <ColorLegend scale={shown.scale} format={shown.metric.format} />}
        <ZoomReset />
      </div>
      <Notice>{heatmap.value.error ?? profile.value.error}</Notice>
      <div class="overview-charts">
        {shown && <MetricMap {...shown} gutter={gutter} />}
        <TrainingCurve gutter={gutter} />
      </div>
    </div>
  );
}
