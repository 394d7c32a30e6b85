/** Sends the requests that a layer's charts make at one moment as one. */
import { type Params, routeUrl, type Transport } from "./transport";

// As in `plugin/run_routes.py`. Escaped twice, long names must still fit the limit on a query.
const BATCHED = ["histograms", "statistics", "units"];
const MOST_REQUESTS = 32;
const LONGEST_REQUEST = 500;

type Outcome = { answer?: unknown; error?: string };

export function batching(transport: Transport): Transport {
  let open: { requests: string[]; outcomes: Promise<Outcome[]> } | null = null;

  function start() {
    const requests: string[] = [];
    const outcomes = Promise.resolve().then(() => {
      if (open?.requests === requests) open = null;
      return transport.get("batch", { get: requests }) as Promise<Outcome[]>;
    });
    return { requests, outcomes };
  }

  async function get(route: string, params: Params, signal?: AbortSignal) {
    const request = routeUrl(route, params).replace("./", "");
    if (!BATCHED.includes(route) || request.length > LONGEST_REQUEST) {
      return transport.get(route, params, signal);
    }
    if (!open || open.requests.length === MOST_REQUESTS) open = start();
    const index = open.requests.push(request) - 1;
    const { answer, error } = (await open.outcomes)[index] as Outcome;
    if (error !== undefined) throw new Error(error);
    return answer;
  }

  return { ...transport, get };
}
