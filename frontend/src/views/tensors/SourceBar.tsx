/** Picks the source and what it is compared with. */
import { batch } from "@preact/signals";
import { Select } from "../../charts/controls";
import { select } from "../../state/selection";
import { NO_REFERENCE, own, type Reference, type Shown, type Sources } from "./sources";

interface Props {
  sources: Sources;
  shown: Shown;
  reference: Reference;
  format: string | undefined;
}

type Option = readonly [string, string];

export function SourceBar({ sources, shown, reference, format }: Props) {
  const options = [
    ...sources.runs.map(({ id, label }): Option => [id, `Snapshots of ${label}`]),
    ...sources.checkpoints.map(({ id, label }): Option => [id, label]),
  ];
  const pickSource = (id: string) =>
    batch(() => {
      const run = sources.runs.find((candidate) => candidate.id === id);
      own.source.value = run ? "" : id;
      own.reference.value = own.referenceStep.value = "";
      select(run ? { run: run.label, attempt: "", step: null } : { step: null });
    });
  const pickReference = (id: string) =>
    batch(() => {
      own.reference.value = id;
      own.referenceStep.value = "";
    });
  const pickReferenceStep = (step: string) => {
    own.referenceStep.value = step;
  };
  const isRun = sources.runs.some(({ id }) => id === reference.source);

  return (
    <div class="toolbar tensors-sources">
      <Select label="Source" value={shown.source ?? ""} options={options} onChange={pickSource} />
      <Select
        label="Difference from"
        value={reference.source ?? NO_REFERENCE}
        options={[[NO_REFERENCE, "nothing"], ...options]}
        onChange={pickReference}
      />
      {reference.stops.length > 1 && (
        <Select
          label="at"
          value={own.referenceStep.value}
          options={[
            ["", reference.isSame ? "the step before" : "its last step"],
            ...reference.stops.map(
              ({ step, label }): Option => [String(step), isRun ? `step ${step}` : label],
            ),
          ]}
          onChange={pickReferenceStep}
        />
      )}
      {shown.stop && (
        <span class="muted tensors-file">
          {shown.stop.label}
          {format && !shown.kind && ` (${format})`}
          {reference.stop && `, against ${reference.stop.label}`}
        </span>
      )}
    </div>
  );
}
