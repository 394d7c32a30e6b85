/** Answers requests from what `layerlens report` recorded in the page. */
import { crop, type Timeline } from "../lib/timeline";
import { unpack } from "../lib/wire";
import { type Params, routeUrl, type Transport } from "./transport";

interface Recorded {
  route: string;
  params: Params;
  /** A packed answer. */
  body: Uint8Array;
}

async function readAnswers(base64: string): Promise<Map<string, Uint8Array>> {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  const plain = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const recorded = unpack(await new Response(plain).arrayBuffer()) as Recorded[];
  return new Map(recorded.map(({ route, params, body }) => [routeUrl(route, params), body]));
}

/** Null unless the page is a report. */
export function embeddedTransport(): Transport | null {
  const [data, worker] = ["data", "worker"].map(
    (part) => document.getElementById(`layerlens-${part}`)?.textContent,
  );
  if (!data || !worker) return null;
  const answers = readAnswers(data);
  return {
    live: false,
    async get(route, params) {
      // Timelines were recorded whole, and the steps asked for are cut from them.
      const { first, last, columns: _columns, rows: _rows, cursor: _cursor, ...rest } = params;
      const body = (await answers).get(routeUrl(route, rest));
      if (!body)
        throw new Error("This report leaves that out. TensorBoard shows it from the logs.");
      const answer = unpack(body.slice().buffer) as { error?: string };
      if (answer.error) throw new Error(answer.error);
      return first == null ? answer : crop(answer as Timeline, Number(first), Number(last));
    },
    layoutWorker: () =>
      new Worker(URL.createObjectURL(new Blob([atob(worker)], { type: "text/javascript" }))),
  };
}
