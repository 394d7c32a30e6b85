/**
 * The first histograms of a kind cost the server a pass over the run, which then serves all layers.
 * Asking for some while the Overview is being read lets the first layer open as fast as the next.
 */
import { useEffect, useMemo } from "preact/hooks";
import { get, transport } from "../../api/client";
import { loggedSteps, openRun, outline } from "../../state/run";

const PAUSE_MS = 300;
// Past this the server's cache no longer holds the run, and each pass would fetch it all again.
const MOST_LAYERS_BY_STEPS = 250_000;

/** Asks once for each kind, one at a time and only while `isAtRest`, so as not to delay a click. */
export function useWarmUp(isAtRest: boolean): void {
  const [run, { data, loading }] = [openRun.value, outline.value];
  const asked = useMemo(() => new Set<string>(), [run]);
  const ready = isAtRest && transport.live && !loading ? data : undefined;
  useEffect(() => {
    if (!ready || ready.layers.length * loggedSteps.peek().length > MOST_LAYERS_BY_STEPS) return;
    let isWanted = true;
    const timer = setTimeout(async () => {
      for (const [kind, name] of Object.entries(ready.first_names)) {
        if (!isWanted || asked.has(kind)) continue;
        asked.add(kind);
        await get("histograms", { ...run, kind, name }).catch(() => {});
      }
    }, PAUSE_MS);
    return () => {
      isWanted = false;
      clearTimeout(timer);
    };
  }, [asked, ready]);
}
