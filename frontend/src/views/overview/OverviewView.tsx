import { ColorLegend } from "../../charts/ColorLegend";
import { Notice } from "../../charts/controls";
import { plural } from "../../lib/format";
import { colored, heatmap, kind, profile } from "../../state/health";
import { outline } from "../../state/run";
import { Findings } from "../Findings";
import { MetricPicker } from "../MetricPicker";
import { ZoomReset } from "../overSteps";
import { ComparisonSummary } from "./ComparisonSummary";
import { MetricMap } from "./MetricMap";
import { TrainingCurve } from "./TrainingCurve";
import { useWarmUp } from "./useWarmUp";
import "./overview.css";

/** Pixels for the names of the heatmap's rows. The loss leaves the same, to share its steps. */
function gutterFor(names: readonly string[]): number {
  const longest = names.reduce((most, name) => Math.max(most, name.length), 0);
  return Math.min(190, Math.max(64, 24 + longest * 6));
}

export function OverviewView() {
  const shown = colored.value;
  const gutter = gutterFor(shown?.data.head.names ?? []);
  const isBusy = heatmap.value.loading || profile.value.loading;
  useWarmUp(shown !== null && !isBusy);
  return (
    <div class="overview" aria-busy={isBusy}>
      <Findings />
      <ComparisonSummary />
      <div class="toolbar">
        <MetricPicker />
        {shown && <ColorLegend scale={shown.scale} format={shown.metric.format} />}
        <ZoomReset />
      </div>
      <Notice>{heatmap.value.error ?? profile.value.error}</Notice>
      <Absences />
      <div class="overview-charts">
        {shown && <MetricMap {...shown} gutter={gutter} />}
        <TrainingCurve gutter={gutter} />
      </div>
    </div>
  );
}

/** The tensors that the heatmap lacks, by the reason for it. */
function Absences() {
  const absences = outline.value.data?.absences.filter((one) => one.kind === kind.value) ?? [];
  return (
    <div class="overview-absences muted">
      {absences.map(({ message, names }) => (
        <details key={message}>
          <summary>
            {names.length === 1 ? names[0] : plural(names.length, "tensor")} — {message}
          </summary>
          <code>{names.join(", ")}</code>
        </details>
      ))}
    </div>
  );
}
