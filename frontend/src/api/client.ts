import { batching } from "./batching";
import { embeddedTransport } from "./embedded";
import { httpTransport, type Params, type Transport } from "./transport";

export { type Params, routeUrl } from "./transport";

export const transport: Transport = embeddedTransport() ?? batching(httpTransport);

/** A route's answer, with NumPy arrays as flat typed arrays. Rejects with the server's sentence. */
export function get<T>(route: string, params: Params = {}, signal?: AbortSignal): Promise<T> {
  return transport.get(route, params, signal) as Promise<T>;
}
