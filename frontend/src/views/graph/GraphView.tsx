/** The model as it ran, with the numbers on it. */
import { useEffect, useRef } from "preact/hooks";
import { get, type Params, routeUrl } from "../../api/client";
import { useLoader } from "../../api/query";
import { Empty, Notice } from "../../charts/controls";
import { type Box, type DiagramColumns, readDiagram } from "../../lib/graph/diagram";
import { layer, select } from "../../state/selection";
import { Canvas } from "./Canvas";
import { Details } from "./Details";
import { Explorer } from "./explorer";
import { warmUp } from "./layOut";
import { opsOf, type Source, showGraph, useSources } from "./source";
import { Toolbar } from "./Toolbar";
import "./graph.css";

export interface Shown {
  address: string;
  params: Params;
  explorer: Explorer;
}

/** Outlives the view, so that coming back from a layer or its ops finds the picture as it was. */
let lastLayers: (Shown & { version: string | undefined }) | undefined;

function useShown(source: Source | undefined) {
  const isOfLayer = source?.id.startsWith("trace:") && opsOf.value;
  const params = source ? { ...source.params, layer: isOfLayer || null } : null;
  const route = source?.route ?? "";
  const version = useRef(source?.version);
  version.current = source?.version;
  const { data, error, loading } = useLoader<Shown>(
    { route, params, version: source?.version },
    (...request) => load(request[0], request[1], version.current),
  );
  const isCurrent = params && data?.address === routeUrl(route, params);
  return { shown: isCurrent ? data : undefined, error: loading ? undefined : error };
}

async function load(route: string, params: Params, version: string | undefined): Promise<Shown> {
  const address = routeUrl(route, params);
  const earlier = lastLayers?.address === address ? lastLayers : undefined;
  if (earlier && earlier.version === version) return earlier;
  const answer = await get<DiagramColumns>(route, params);
  const explorer = new Explorer(readDiagram(answer), earlier?.explorer);
  const shown = { address, params, explorer };
  if (route === "graph/layers") lastLayers = { ...shown, version };
  return shown;
}

/** Keeps the selected box and the tab's selected layer in step. Returns how to pick a box. */
function usePicking(shown: Shown | undefined): (box: Box | null) => void {
  const explorer = shown?.explorer;
  const isOfLayers = explorer?.diagram.noun === "layer";
  const nameOf = (box: Box | null) => box?.layer ?? "";
  useEffect(() => {
    if (!explorer || !isOfLayers || nameOf(explorer.selected.peek()) === layer.value) return;
    const { byName, boxes } = explorer.diagram;
    const box = byName.get(layer.value) ?? boxes.find((each) => each.layer === layer.value);
    if (box) explorer.reveal(box);
    else explorer.selected.value = null;
  }, [explorer, layer.value]);
  return (box) => {
    if (explorer) explorer.selected.value = box;
    if (isOfLayers) select({ layer: nameOf(box) });
  };
}

export function GraphView() {
  useEffect(warmUp, []);
  const sources = useSources();
  const { shown, error } = useShown(sources.shown);
  const pick = usePicking(shown);
  const body = useRef<HTMLDivElement>(null);

  if (sources.all.length === 0 && !sources.loading && !sources.error) return <NoGraph />;
  const trace = sources.all.find(({ id }) => id.startsWith("trace:"));
  const showOps = trace && ((box: Box) => showGraph(trace.id, box.name));
  const reveal = (box: Box) => {
    shown?.explorer.reveal(box);
    pick(box);
  };
  const problem = error ?? (sources.shown ? undefined : sources.error);
  return (
    <div class="graph-view">
      <Toolbar sources={sources} explorer={shown?.explorer} reveal={reveal} body={body} />
      <div class="graph-main" ref={body}>
        {shown ? (
          <>
            <Canvas
              explorer={shown.explorer}
              onPick={pick}
              onEnter={(box) => box.role === "layer" && showOps?.(box)}
            />
            <Details {...{ shown, sources, reveal, showOps }} />
          </>
        ) : (
          <div class="graph-waiting">
            {problem ? <Notice>{problem}</Notice> : <span class="muted">Reading the graph…</span>}
          </div>
        )}
      </div>
    </div>
  );
}

function NoGraph() {
  return (
    <Empty title="No graph">
      <p>
        The callback, <code>ll.watch</code> and <code>ll.probe</code> record the graph with their
        first step. A run written with <code>ll.Writer</code> has none.
      </p>
      <p>
        Traces from <code>tf.summary.trace_export</code>, <code>graph_def</code> events,{" "}
        <code>saved_model.pb</code> and <code>.meta</code> files under the log directory show here
        too.
      </p>
    </Empty>
  );
}
