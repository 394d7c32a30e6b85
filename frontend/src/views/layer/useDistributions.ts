import { useMemo } from "preact/hooks";
import type { Params } from "../../api/client";
import { useTimeline } from "../../api/query";
import type { LoggedTensor } from "../../api/types";
import { distributions, type HistogramTimeline } from "../../lib/distribution";
import type { Timeline } from "../../lib/timeline";
import { counterpart, otherRevision } from "../../state/compare";
import { openRun, revision } from "../../state/run";

/** A route's timeline of a tensor, and of its counterpart in the compared run. */
export function useBothRuns<T extends Timeline>(
  route: string,
  tensor: LoggedTensor,
  steps: Params | null,
) {
  const { name, kind } = tensor;
  const own = useTimeline<T>(
    route,
    openRun.value && { ...openRun.value, name, kind, ...steps },
    revision.value,
  );
  const theirs = counterpart(tensor);
  const other = useTimeline<T>(route, theirs && { ...theirs, ...steps }, otherRevision.value);
  return {
    own: own.data,
    other: other.data,
    error: own.error ?? other.error,
    loading: own.loading,
  };
}

export function useDistributions(tensor: LoggedTensor, steps: Params | null, magnitude: boolean) {
  const query = useBothRuns<HistogramTimeline>("histograms", tensor, steps);
  const useRead = (data: HistogramTimeline | undefined) =>
    useMemo(() => (data ? distributions(data, magnitude) : []), [data, magnitude]);
  return { ...query, own: useRead(query.own), other: useRead(query.other) };
}
