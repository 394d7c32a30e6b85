/** What the core routes answer; docs/http.md describes each field. */

export interface RunList {
  runs: string[];
}

export interface RunInfo {
  run: string;
  revision: string;
  steps: Float64Array;
}

export type Severity = "error" | "warning" | "note";

export interface Finding {
  rule: string;
  severity: Severity;
  layer: string | null;
  step: number | null;
  message: string;
  advice: string;
}
