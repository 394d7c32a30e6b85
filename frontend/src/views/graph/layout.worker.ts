import { layoutLevel } from "../../lib/graph/layoutLevel";
import type { Level } from "../../lib/graph/level";

// A failure is left uncaught: the page then lays the level out itself, and reports what went wrong.
self.onmessage = (event: MessageEvent<Level>) => self.postMessage(layoutLevel(event.data));
