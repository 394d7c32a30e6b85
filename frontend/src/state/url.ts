/** State that lives in the address bar, so that a pasted link restores it. */
import { batch, type Signal, signal } from "@preact/signals";
import { readHash, writeHash } from "../lib/hash";
import { host } from "./host";

const WRITE_DELAY_MILLISECONDS = 200; // Browsers refuse a flood of history changes.

const params = new Map<string, { state: Signal<string>; fallback: string }>();
let timer: ReturnType<typeof setTimeout> | undefined;

/** The signal for `key`; call it at the top of a module. The URL omits it while at `fallback`. */
export function urlParam(key: string, fallback = ""): Signal<string> {
  const state = signal(readHash(host.location.hash).get(key) ?? fallback);
  params.set(key, { state, fallback });
  state.subscribe(() => {
    clearTimeout(timer);
    timer = setTimeout(write, WRITE_DELAY_MILLISECONDS);
  });
  return state;
}

function write(): void {
  const chosen = [...params].filter(([, { state, fallback }]) => state.value !== fallback);
  const values = new Map(chosen.map(([key, { state }]) => [key, state.value]));
  const address = new URL(host.location.href);
  address.hash = writeHash(address.hash, values);
  host.history.replaceState(host.history.state, "", address);
}

host.addEventListener("hashchange", () => {
  const values = readHash(host.location.hash);
  if (values.size === 0) return; // TensorBoard changed tabs.
  batch(() => {
    for (const [key, { state, fallback }] of params) state.value = values.get(key) ?? fallback;
  });
});
