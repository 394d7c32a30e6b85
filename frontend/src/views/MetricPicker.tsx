import { Select } from "../charts/controls";
import { KIND_LABELS, METRICS } from "../lib/metrics";
import { kind, metric, offeredKinds } from "../state/health";
import { select } from "../state/selection";

export function MetricSelect() {
  const options = METRICS.map(({ id, label }) => [id, label] as const);
  return (
    <span title={metric.value.description}>
      <Select
        label="Metric"
        value={metric.value.id}
        options={options}
        onChange={(id) => select({ metric: id })}
      />
    </span>
  );
}

/** Chooses what layers are coloured by: a metric, and the kind that it is taken of. */
export function MetricPicker() {
  const options = offeredKinds.value.map((id) => [id, KIND_LABELS[id]] as const);
  return (
    <span class="toolbar">
      <MetricSelect />
      <Select
        label="Taken of"
        value={kind.value}
        options={options}
        onChange={(id) => select({ kind: id, name: "" })}
      />
    </span>
  );
}
