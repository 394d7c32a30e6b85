/** The table of runs, from the rows that `views/summary.py` makes. */
import { formatCount, formatNumber } from "./format";
import { compareNames } from "./names";
import { matcher } from "./tree";

export type Hyperparameter = string | number | boolean;
export type Severity = "error" | "warning" | "note";

export interface Score {
  final: number;
  final_step: number;
  better: "lower" | "higher" | null;
  best: number | null;
  best_step: number | null;
}

export interface Summary {
  run: string;
  error: string | null;
  revision: string;
  attempts: number;
  steps: number;
  worst: {
    rule: string;
    severity: Severity;
    layer: string | null;
    step: number;
    message: string;
  } | null;
  findings: number;
  scores: Record<string, Score>;
  hyperparameters: Record<string, Hyperparameter>;
}

/** A run is listed before its summary has come. */
export interface Row {
  run: string;
  summary: Summary | undefined;
}

export interface Column {
  /** As in the URL. */
  id: string;
  label: string;
  /** Stands above the label. */
  over?: string;
  /** Whether the first click puts the highest first. */
  highFirst?: boolean;
  value(summary: Summary): Hyperparameter | null | undefined;
  /** The step of the value. */
  step?(summary: Summary): number | null | undefined;
  /** Whether the table marks the best run's value. */
  isRanked?: boolean;
}

export const SEVERITIES: readonly Severity[] = ["error", "warning", "note"];

export const ruleInWords = (rule: string) => rule.replace("non_", "non-").replaceAll("_", " ");

const own = <T>(record: Record<string, T>, key: string) =>
  Object.hasOwn(record, key) ? record[key] : undefined;

export const RUN: Column = { id: "run", label: "Run", value: ({ run }) => run };
export const FINDING: Column = {
  id: "finding",
  label: "Worst finding",
  value: ({ error, worst }) =>
    error ? -1 : worst ? SEVERITIES.indexOf(worst.severity) : SEVERITIES.length,
};
const STEPS: Column = { id: "steps", label: "Steps", highFirst: true, value: (one) => one.steps };

/** The columns after the run and its finding: steps, scores, and the hyperparameters that differ. */
export function valueColumns(summaries: readonly Summary[]): Column[] {
  const curves = new Map(summaries.flatMap(({ scores }) => Object.entries(scores)));
  const scores = [...curves].flatMap(([curve, { better }]) =>
    (better ? (["final", "best"] as const) : (["final"] as const)).map(
      (which): Column => ({
        id: `${which}:${curve}`,
        label: curve,
        over: which,
        highFirst: better === "higher",
        isRanked: better !== null,
        value: (one) => own(one.scores, curve)?.[which],
        step: (one) => own(one.scores, curve)?.[`${which}_step`],
      }),
    ),
  );
  const settings = summaries.filter(({ steps }) => steps > 0).map((one) => one.hyperparameters);
  const differing = [...new Set(settings.flatMap(Object.keys))]
    .filter((name) => new Set(settings.map((one) => own(one, name))).size > 1)
    .map(
      (name): Column => ({
        id: `setting:${name}`,
        label: name,
        value: (one) => own(one.hyperparameters, name),
      }),
    );
  return [STEPS, ...scores, ...differing];
}

export function valueInWords(value: Hyperparameter | null | undefined): string {
  if (typeof value !== "number") return String(value ?? "–");
  return Number.isInteger(value) && Math.abs(value) < 1e9
    ? formatCount(value)
    : formatNumber(value, 4);
}

/** By name among equals. Rows without a value, or with NaN, come last either way. */
export function sortRows(rows: readonly Row[], column: Column, descending: boolean): Row[] {
  const keyed = rows.map((row) => {
    const value = column === RUN ? row.run : row.summary && column.value(row.summary);
    return { row, value, lacks: value == null || Number.isNaN(value) };
  });
  keyed.sort((a, b) => {
    const order =
      typeof a.value === "number" && typeof b.value === "number"
        ? a.value - b.value
        : compareNames(String(a.value), String(b.value));
    const byValue = a.lacks || b.lacks ? +a.lacks - +b.lacks : descending ? -order : order;
    return byValue || compareNames(a.row.run, b.row.run);
  });
  return keyed.map(({ row }) => row);
}

/** The best finite value in a ranked column. */
export function bestIn(column: Column, summaries: readonly Summary[]): number | undefined {
  if (!column.isRanked || summaries.length < 2) return undefined;
  const values = summaries.map((one) => column.value(one)).filter(Number.isFinite) as number[];
  return values.sort((a, b) => a - b).at(column.highFirst ? -1 : 0);
}

/** As a script holds it, as the table shows it, and as Python prints it. */
function spellings(value: Hyperparameter): string[] {
  const shown = valueInWords(value);
  const typed = shown.replaceAll("−", "-");
  const short = typeof value === "number" && value < 1 ? [value.toExponential()] : [];
  const padded = [typed, ...short].map((text) => text.replace(/e-(\d)$/, "e-0$1"));
  return [String(value), shown, typed, ...short, ...padded];
}

/** The search looks at the name, the worst finding, and each `hyperparameter=value`. */
export function searchRows(rows: readonly Row[], search: string): Row[] {
  const matches = matcher(search);
  return rows.filter(({ run, summary }) => {
    const worst = summary?.worst;
    const finding = worst ? [worst.severity, worst.rule, ruleInWords(worst.rule), worst.layer] : [];
    const settings = Object.entries(summary?.hyperparameters ?? {}).flatMap(([name, value]) =>
      spellings(value).map((text) => `${name}=${text}`),
    );
    return matches([run, ...finding, ...settings].join(" "));
  });
}
