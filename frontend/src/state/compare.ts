/** The second run, which is laid over the first. */
import { computed } from "@preact/signals";
import { transport } from "../api/client";
import { follow } from "../api/query";
import type { Comparison, LoggedTensor } from "../api/types";
import { shortener } from "../lib/names";
import { followRun, openRun, revision, run } from "./run";
import { chosen } from "./selection";

const wanted = computed(() => {
  const [name, attempt] = [chosen.compare.value, chosen.compare_attempt.value];
  const isSame = name === run.value && attempt === chosen.attempt.value;
  return transport.live && name && !isSame ? { run: name, attempt: attempt || null } : null;
});

const otherQuery = followRun(() => wanted.value);

export const compareError = computed(() => otherQuery.value.error);
/** The compared run's name; null without one, and until it has opened. */
export const otherRun = computed(() =>
  wanted.value && otherQuery.value.data?.run === wanted.value.run ? wanted.value.run : null,
);
/** What names the compared run and attempt in a request of their own; null as `otherRun` is. */
export const otherParams = computed(() => (otherRun.value ? wanted.value : null));
/** What names them in a request for the selected run. */
export const compareParams = computed(() => ({
  compare: otherRun.value,
  compare_attempt: otherParams.value?.attempt,
}));

// Both stand in every legend.
const LONGEST_NAME = 32;

const labelOf = (whole: string, attempt: string | null) => {
  const both = [run.value ?? "", otherRun.value ?? ""];
  const name = otherRun.value ? shortener(both)(whole, LONGEST_NAME) : whole;
  if (attempt) return `${name}, attempt ${attempt}`;
  return otherRun.value === run.value ? `${name}, newest attempt` : name;
};
/** The two runs as the user reads them, with the attempt where that tells them apart. */
export const ownLabel = computed(() => labelOf(run.value ?? "", chosen.attempt.value));
export const otherLabel = computed(() =>
  otherParams.value ? labelOf(otherParams.value.run, otherParams.value.attempt) : null,
);
export const otherInfo = computed(() => (otherRun.value ? otherQuery.value.data : undefined));
export const otherRevision = computed(() => otherQuery.value.data?.revision ?? "");
export const bothRevisions = computed(() => `${revision.value} ${otherRevision.value}`);

export const comparison = follow<Comparison>(() => ({
  route: "comparison",
  params: openRun.value && otherRun.value ? { ...openRun.value, ...compareParams.value } : null,
  version: bothRevisions.value,
}));

/** What names a tensor's counterpart in a request; null when the other run has none. */
export function counterpart({ name, kind }: LoggedTensor) {
  const { data } = comparison.value;
  if (!data || data.unmatched.some((key) => key[0] === name && key[1] === kind)) return null;
  return {
    ...otherParams.value,
    name: data.renamed.find(([own]) => own === name)?.[1] ?? name,
    kind,
  };
}
