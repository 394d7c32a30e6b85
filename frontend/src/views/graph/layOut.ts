/** Lays out levels in a worker or, where there can be none, in the page, one level a task. */
import { transport } from "../../api/client";
import { layoutLevel } from "../../lib/graph/layoutLevel";
import type { Level, LevelLayout } from "../../lib/graph/level";

const MOST_REMEMBERED = 2000;

/** Repeated blocks are laid out once, and opening one group redoes only those around it. */
const remembered = new Map<string, Promise<LevelLayout>>();
let worker: Worker | null | undefined;
let queue: Promise<unknown> = Promise.resolve();

/** Starts the worker while the graph is still on its way. */
export function warmUp(): void {
  if (worker !== undefined) return;
  try {
    worker = transport.layoutWorker();
    worker.addEventListener("error", (event) => {
      event.preventDefault();
      worker?.terminate();
      worker = null;
    });
  } catch {
    worker = null;
  }
}

export function layOut(level: Level): Promise<LevelLayout> {
  const key = JSON.stringify(level);
  const known = remembered.get(key);
  if (known) return known;
  if (remembered.size >= MOST_REMEMBERED) remembered.clear();
  const layout = queue.then(() => inWorker(level)).catch(() => inPage(level));
  queue = layout.catch(() => undefined);
  remembered.set(key, layout);
  return layout;
}

function inWorker(level: Level): Promise<LevelLayout> {
  warmUp();
  return new Promise((resolve, reject) => {
    if (!worker) return reject();
    worker.onmessage = (event) => resolve(event.data);
    worker.onerror = reject;
    worker.postMessage(level);
  });
}

async function inPage(level: Level): Promise<LevelLayout> {
  await new Promise((resolve) => setTimeout(resolve));
  return layoutLevel(level);
}
