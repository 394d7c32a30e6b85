/** The loss, or another metric of training, on the heatmap's steps. */
import { useTimeline } from "../../api/query";
import { Curves } from "../../charts/Curves";
import { Notice, Select } from "../../charts/controls";
import { describeCell, Facts } from "../../charts/Facts";
import { formatSteps } from "../../lib/format";
import { type Grid, PRESENT } from "../../lib/grid";
import { otherRevision, otherRun } from "../../state/compare";
import { atStep, openRun, revision } from "../../state/run";
import { urlParam } from "../../state/url";
import { zoom, zoomTo } from "../../state/zoom";
import { overSteps } from "../overSteps";
import { useCurves } from "../useCurves";

const chosenCurve = urlParam("curve");

function useTraining(steps: object | null) {
  const own = useTimeline<Grid>(
    "training",
    openRun.value && { ...openRun.value, ...steps },
    revision.value,
  );
  const theirs = otherRun.value ? { run: otherRun.value, ...steps } : null;
  const other = useTimeline<Grid>("training", theirs, otherRevision.value);
  const names = own.data?.head.names ?? [];
  const name = names.find((candidate) => candidate === chosenCurve.value) ?? names[0];
  return { names, name, error: own.error, curves: useCurves(name ?? "", own.data, other.data) };
}

export function TrainingCurve({ gutter }: { gutter: number }) {
  const { names, name, error, curves } = useTraining(zoom.value);
  if (name === undefined) return <Notice>{error}</Notice>;
  const options = names.map((option) => [option, option] as const);
  const pick = (option: string) => {
    chosenCurve.value = option;
  };
  return (
    <div class="overview-row curve">
      <Curves
        {...overSteps(`${name} by step`)}
        curves={curves}
        positive
        gutter={gutter}
        yTitle={name}
        onDrag={zoomTo}
      />
      <div class="overview-curve-facts">
        <Select label="Curve" value={name} options={options} onChange={pick} />
        <AtStep />
      </div>
    </div>
  );
}

function AtStep() {
  const facts = useTraining(atStep.value).curves.flatMap(({ name, cells: [cell] }) =>
    cell && cell.marks & PRESENT
      ? [
          [
            [otherRun.value ? name : "", formatSteps(cell.first, cell.last)]
              .filter(Boolean)
              .join(", "),
            describeCell(cell),
          ] as const,
        ]
      : [],
  );
  return <Facts facts={facts} />;
}
