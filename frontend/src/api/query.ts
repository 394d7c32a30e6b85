/** Answers of routes as state: the last one stays on screen while the next one loads. */
import { effect, type ReadonlySignal, signal, untracked } from "@preact/signals";
import { useEffect, useMemo } from "preact/hooks";
import { get, type Params, routeUrl } from "./client";

export interface Query<T> {
  /** While `loading`, this is still the answer to the previous request. */
  readonly data: T | undefined;
  readonly error: string | undefined;
  readonly loading: boolean;
}

type Load<T> = (previous: T | undefined) => Promise<T>;

const IDLE = { data: undefined, error: undefined, loading: false };

/** Runs one load at a time and then only the newest waiting one, so a drag cannot pile them up. */
export class Loader<T> {
  readonly state = signal<Query<T>>(IDLE);
  private key: string | null = null;
  private waiting: Load<T> | null = null;
  private running = false;

  /** Loads unless `key` is that of the last request. Null forgets the answer. */
  request(key: string | null, load: Load<T>): void {
    if (key === this.key) return;
    this.key = key;
    this.waiting = key === null ? null : load;
    this.state.value = key === null ? IDLE : { ...this.state.peek(), loading: true };
    if (!this.running) untracked(() => void this.drain());
  }

  private async drain(): Promise<void> {
    this.running = true;
    while (this.waiting) {
      const load = this.waiting;
      this.waiting = null;
      const outcome = await load(this.state.peek().data).then(
        (data) => ({ data, error: undefined }),
        (error: Error) => ({ data: undefined, error: error.message }),
      );
      if (this.key === null || (this.waiting && outcome.error)) continue;
      this.state.value = { ...outcome, loading: this.waiting !== null };
    }
    this.running = false;
  }
}

/** Asks `route` whenever `params` or `version` change. With null `params`, asks nothing. */
export function useQuery<T>(route: string, params: Params | null, version: unknown = ""): Query<T> {
  const loader = useMemo(() => new Loader<T>(), []);
  const key = params && `${routeUrl(route, params)} ${version}`;
  useEffect(() => loader.request(key, () => get<T>(route, params ?? {})), [key]);
  useEffect(() => () => loader.request(null, () => get<T>(route)), []);
  const state = loader.state.value;
  if (key === null) return IDLE;
  return state === IDLE ? { ...IDLE, loading: true } : state;
}

/** The same outside a component: `describe` reads signals, and gives the key and the load. */
export function follow<T>(describe: () => [string, Load<T>] | null): ReadonlySignal<Query<T>> {
  const loader = new Loader<T>();
  effect(() => {
    const [key, load] = describe() ?? [null, () => Promise.reject()];
    loader.request(key, load);
  });
  return loader.state;
}
