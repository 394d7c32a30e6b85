/** One tensor: over time, and at the selected step. */
import { transport } from "../../api/client";
import type { LoggedTensor } from "../../api/types";
import { Bands } from "../../charts/Bands";
import { Curves } from "../../charts/Curves";
import { Notice } from "../../charts/controls";
import { Ridges } from "../../charts/Ridges";
import { StepHistogram } from "../../charts/StepHistogram";
import { describeFlags } from "../../lib/flags";
import { formatCount } from "../../lib/format";
import type { Grid } from "../../lib/grid";
import { KIND_LABELS, kindInWords, metricById } from "../../lib/metrics";
import { comparison, counterpart, otherLabel, ownLabel } from "../../state/compare";
import { metric } from "../../state/health";
import { palette } from "../../state/host";
import { atStep, step } from "../../state/run";
import { chosen, jump } from "../../state/selection";
import { zoom, zoomTo } from "../../state/zoom";
import { Card } from "../Card";
import { overSteps } from "../overSteps";
import { useCurves } from "../useCurves";
import { CardTitle } from "./CardTitle";
import { chart, magnitude, pointedCard } from "./options";
import { Statistics } from "./Statistics";
import { useBothRuns, useDistributions } from "./useDistributions";

type OfTensor = { tensor: LoggedTensor };

export function TensorCard({ layer, tensor }: OfTensor & { layer: string }) {
  const { name, kind, shape, absence } = tensor;
  const label = `${kindInWords(kind)} ${name}`;
  const named = chosen.name.value === name && chosen.kind.value === kind;
  if (shape === null) {
    return (
      <section class={named ? "card layer-absent wanted" : "card layer-absent"} aria-label={label}>
        <CardTitle title={KIND_LABELS[kind]} name={name} />
        <p class="muted">{absence}</p>
      </section>
    );
  }
  return (
    <Card label={label} wanted={named && !pointedCard.value}>
      <CardTitle
        title={KIND_LABELS[kind]}
        name={name}
        hasBoth={!comparison.value.data || !!counterpart(tensor)}
      >
        {transport.live && tensor.has_snapshot && (
          <button
            type="button"
            class="link"
            onClick={() => jump({ view: "tensors", layer, name, kind })}
          >
            Open the tensor
          </button>
        )}
      </CardTitle>
      <Charts tensor={tensor} />
    </Card>
  );
}

type AtStepProps = OfTensor & { now: ReturnType<typeof useDistributions> };

const runNames = () => [ownLabel.value, otherLabel.value ?? ""] as const;

function Charts({ tensor }: OfTensor) {
  const now = useDistributions(tensor, atStep.value, magnitude.value);
  return (
    <>
      {chart.value === "curve" ? (
        <MetricCurve tensor={tensor} />
      ) : (
        <History tensor={tensor} now={now} />
      )}
      <AtStep tensor={tensor} now={now} />
    </>
  );
}

function History({ tensor, now }: AtStepProps) {
  const { own, other, error, loading } = useDistributions(tensor, zoom.value, magnitude.value);
  const Chart = chart.value === "bands" ? Bands : Ridges;
  return (
    <div class="layer-history" aria-busy={loading}>
      <Notice>{error}</Notice>
      {own.length > 0 && (
        <Chart
          {...overSteps("Histograms over time")}
          own={own}
          other={other}
          selected={now.own[0]}
          runs={runNames()}
          magnitude={magnitude.value}
        />
      )}
    </div>
  );
}

function MetricCurve({ tensor }: OfTensor) {
  const { own, other, error, loading } = useBothRuns<Grid>("statistics", tensor, zoom.value);
  const shown = metric.value.kinds.includes(tensor.kind) ? metric.value : metricById("std");
  const curves = useCurves(shown.id, own, other);
  return (
    <div class="layer-history" aria-busy={loading}>
      <Notice>{error}</Notice>
      {own && (
        <Curves
          {...overSteps(`${shown.label} over time`)}
          curves={curves}
          positive={shown.scale === "log"}
          format={shown.scale === "linear" ? shown.format : undefined}
          xTitle="step"
          yTitle={shown.label.toLowerCase()}
          gutter={64}
          onDrag={zoomTo}
        />
      )}
    </div>
  );
}

function AtStep({ tensor, now: query }: AtStepProps) {
  const [[own], [other]] = [query.own, query.other];
  if (!own) {
    const why =
      query.error ?? tensor.absence ?? `Not logged at step ${formatCount(step.value ?? 0)}.`;
    return (
      <p class="muted" aria-busy={query.loading}>
        {!query.loading && why}
      </p>
    );
  }
  return (
    <div aria-busy={query.loading}>
      <div class="card-title">
        <span class="muted">
          At step {formatCount(own.step)}
          {!transport.live && own.step !== step.value && ", the closest in this report"}
        </span>
        {describeFlags(own.flags).map(({ label, meaning }) => (
          <span key={label} class="chip note" title={meaning}>
            {label}
          </span>
        ))}
      </div>
      <div class="layer-histogram">
        {own.total > (magnitude.value ? own.zeros : 0) ? (
          <StepHistogram
            label="Histogram at the selected step"
            own={own}
            other={other}
            magnitude={magnitude.value}
            palette={palette.value}
            runs={runNames()}
            gutter={14}
          />
        ) : (
          <p class="muted">
            {own.total > 0
              ? "Every finite value is zero."
              : own.count > 0 && own.nan + own.inf === own.count
                ? "No value is finite."
                : "There is no histogram to draw."}
          </p>
        )}
      </div>
      <Statistics own={own} other={other} />
    </div>
  );
}
