/** Where two runs part, and which layers have no counterpart. */
import type { Comparison } from "../../api/types";
import { Notice } from "../../charts/controls";
import { formatCount, formatNumber, plural } from "../../lib/format";
import { kindInWords } from "../../lib/metrics";
import { comparison, otherLabel, ownLabel } from "../../state/compare";
import { colored } from "../../state/health";
import { jump } from "../../state/selection";

const STATISTICS: Record<string, string> = {
  std: "spread",
  min: "minimum",
  max: "maximum",
  nan: "NaN count",
  inf: "count of infinities",
};

export function ComparisonSummary() {
  const { data, error } = comparison.value;
  if (!data) return <Notice>{error}</Notice>;
  const lists = [
    [`Only in ${ownLabel.value}`, data.only_here],
    [`Only in ${otherLabel.value}`, data.only_there],
    ["Tensors without a partner", data.not_compared],
    ["Matched by position and shape", data.renamed.map((pair) => pair.join(" = "))],
  ] as const;
  return (
    <section class="notice note comparison" aria-label="Comparison">
      <Parting {...data} />{" "}
      <span class="muted">
        Colours show {ownLabel.value} {colored.value?.data.head.difference ? "−" : "÷"}{" "}
        {otherLabel.value}.
      </span>
      {lists
        .filter(([, names]) => names.length > 0)
        .map(([title, names]) => (
          <details key={title}>
            <summary>
              {title} ({formatCount(names.length)})
            </summary>
            <code>{names.join(", ")}</code>
          </details>
        ))}
    </section>
  );
}

const FROM_ROUNDING =
  " Its gradient is as small as rounding errors, which the optimizer scales up. All else agrees up to here.";

function Parting({ parting, matched_layers, common_steps, built, validation }: Comparison) {
  if (matched_layers === 0) return <strong>The runs have no layer in common.</strong>;
  if (common_steps === 0) return <strong>The runs have no logged step in common.</strong>;
  if (!parting) {
    const shared = `${plural(matched_layers, "layer")} and ${plural(common_steps, "step")}`;
    if (!validation) return <strong>The runs agree in the {shared} that they share.</strong>;
    const { name, step, own, other } = validation;
    return (
      <>
        <strong>The runs agree in training, but not in validation:</strong> <code>{name}</code> is{" "}
        {formatNumber(own, 4)} against {formatNumber(other, 4)} at step {formatCount(step)}. They
        share {shared}.
      </>
    );
  }
  const { step, layer, name, kind, statistic, own, other, from_rounding } = parting;
  const show = () => jump({ view: "layer", layer, name, kind, step, zoom: "", chart: "" });
  return (
    <>
      <strong>
        The runs part at step {formatCount(step)}, in{" "}
        <button type="button" class="link" onClick={show}>
          {layer}
        </button>
        :
      </strong>{" "}
      the {kindInWords(kind)} <code>{name}</code> has a {STATISTICS[statistic] ?? statistic} of{" "}
      {formatNumber(own, 5)} against {formatNumber(other, 5)}.{from_rounding && FROM_ROUNDING}
      {built && howBuilt(built)}
    </>
  );
}

function howBuilt({ here, there }: NonNullable<Comparison["built"]>): string {
  const sides = [
    [here, ownLabel.value],
    [there, otherLabel.value],
  ] as const;
  const sentences = sides
    .filter(([{ after }]) => after.length > 0)
    .map(([{ after }, run]) => ` Only in ${run} does it come after layer ${after.join(" and ")}.`);
  if (here.function && there.function && here.function !== there.function) {
    const functions = sides.map(([side, run]) => `${side.function} in ${run}`);
    sentences.push(` Its activation function is ${functions.join(" and ")}.`);
  }
  return sentences.join("");
}
