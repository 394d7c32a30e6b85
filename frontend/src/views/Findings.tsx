/** What went wrong, where and when, with the way to the chart that shows it. */
import { useLayoutEffect, useState } from "preact/hooks";
import type { Findings as Checked, Finding } from "../api/types";
import { Notice } from "../charts/controls";
import { useSize } from "../charts/useSize";
import { groupOf } from "../lib/curves";
import { formatSteps, plural } from "../lib/format";
import { isData, METRICS } from "../lib/metrics";
import { ruleInWords } from "../lib/runs";
import { findings } from "../state/health";
import { jump } from "../state/selection";
import { CARDS } from "./layer/options";
import "./findings.css";

export function SeverityMark({ finding }: { finding: Pick<Finding, "rule" | "severity"> }) {
  const words = `${finding.severity}: ${ruleInWords(finding.rule)}`;
  return (
    <span class={`severity ${finding.severity}`} role="img" aria-label={words} title={words} />
  );
}

function show({ layer, step, name, kind, metric, rule }: Finding): void {
  const always = { step, zoom: "", search: "" };
  if (metric === "curve") {
    jump({ ...always, view: "training", curve: groupOf(name ?? "loss") });
    return;
  }
  const hasCurve = METRICS.some(({ id }) => id === metric);
  const hasCard = CARDS.includes(metric ?? "");
  const holder = isData(kind) ? name : (layer ?? (hasCard ? name : null));
  const withoutChart = rule === "retracing" ? "graph" : "overview";
  jump({
    ...always,
    view: holder === null || (name === null && !hasCard) ? withoutChart : "layer",
    layer: holder ?? "",
    name: name ?? "",
    ...(kind && { kind }),
    evidence: hasCurve || hasCard ? (metric ?? "") : "",
  });
}

function Place({ finding: { layer, step, last_step } }: { finding: Finding }) {
  return (
    <>
      {layer !== null && <code>{layer}</code>}
      <span class="muted">{formatSteps(step, last_step ?? step)}</span>
    </>
  );
}

export function FindingCard({ finding }: { finding: Finding }) {
  const { rule, severity, message, advice, symptoms } = finding;
  return (
    <article class={`notice finding ${severity}`}>
      <SeverityMark finding={finding} />
      <div>
        <span class="finding-name" title="The rule's name, and its section in LayerLens' manual">
          <code>{rule}</code> · docs/findings.md#{rule.replaceAll("_", "-")}
        </span>
        <h2>
          <span class="finding-rule">{ruleInWords(rule)}</span>
          <Place finding={finding} />
        </h2>
        <p>{message}</p>
        <p class="muted">{advice}</p>
        {symptoms.length > 0 && (
          <details>
            <summary>{plural(symptoms.length, "symptom")} of this</summary>
            <ul>
              {symptoms.map((symptom) => (
                <li key={symptom.message}>
                  <button type="button" class="link" onClick={() => show(symptom)}>
                    {ruleInWords(symptom.rule)}
                  </button>
                  : {symptom.message}
                </li>
              ))}
            </ul>
          </details>
        )}
      </div>
      <button type="button" class="button" onClick={() => show(finding)}>
        Show
      </button>
    </article>
  );
}

export function Findings() {
  const { data, error } = findings.value;
  if (error) return <Notice>The run could not be checked: {error}</Notice>;
  if (!data) return <p class="notice findings muted">Checking the run…</p>;
  return <FindingList {...data} />;
}

// A finding is in sight if its heading is.
const HEADING_PIXELS = 28;

function FindingList({ findings: all, checked }: Checked) {
  const [list, size] = useSize<HTMLElement>();
  const [[above, below], setHidden] = useState<[number, number]>([0, 0]);
  const count = () => {
    const { top, bottom } = (list.current as HTMLElement).getBoundingClientRect();
    const cards = [...(list.current as HTMLElement).querySelectorAll("article")];
    const boxes = cards.map((card) => card.getBoundingClientRect());
    setHidden([
      boxes.filter((box) => box.bottom < top + HEADING_PIXELS).length,
      boxes.filter((box) => box.top > bottom - HEADING_PIXELS).length,
    ]);
  };
  useLayoutEffect(count, [all, size]);
  const scroll = () => {
    const next = below > 0 ? all.length - below : 0;
    list.current?.querySelectorAll("article")[next]?.scrollIntoView({ block: "nearest" });
  };
  return (
    <div class="finding-list">
      <section ref={list} class="findings" aria-label="Findings" onScroll={count}>
        {all.every(({ severity }) => severity === "note") && (
          <AllClear checked={checked} findings={all} />
        )}
        {all.map((finding) => (
          <FindingCard key={finding.message} finding={finding} />
        ))}
      </section>
      {above + below > 0 && (
        <button type="button" class="link" onClick={scroll}>
          {below > 0
            ? `${plural(below, "more finding")} below ↓`
            : `${plural(above, "more finding")} above ↑`}
        </button>
      )}
    </div>
  );
}

function AllClear({ checked, findings: notes }: Checked) {
  const rules = Object.entries(checked).filter(([rule]) => !notes.some((one) => one.rule === rule));
  return (
    <details class="notice good all-clear">
      <summary>
        <strong>No problems found.</strong>{" "}
        <span class="muted">Checked: {rules.map(([rule]) => ruleInWords(rule)).join(", ")}.</span>
      </summary>
      <ul>
        {rules.map(([rule, description]) => (
          <li key={rule}>
            {ruleInWords(rule)}: <span class="muted">{description}</span>
          </li>
        ))}
      </ul>
    </details>
  );
}
