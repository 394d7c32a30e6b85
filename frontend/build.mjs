// Writes the bundle to tb_layerlens/static/. With --check, fails if what is there is stale.
import { existsSync, mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { basename, join } from "node:path";
import { fileURLToPath } from "node:url";
import { gzipSync } from "node:zlib";
import { build } from "esbuild";

const MAX_GZIPPED_SCRIPT_BYTES = 150_000;
const here = fileURLToPath(new URL(".", import.meta.url));
const target = join(here, "..", "tb_layerlens", "static");

function bundle(entryPoints, format) {
  return build({
    absWorkingDir: here,
    entryPoints,
    format,
    outdir: target,
    bundle: true,
    minify: true,
    target: "es2022",
    legalComments: "none",
    write: false,
    logLevel: "warning",
  });
}

/** The licence of every package that ships, read from the lock file. */
function licences() {
  const { packages } = JSON.parse(readFileSync(join(here, "package-lock.json"), "utf8"));
  const shipped = Object.entries(packages).filter(([path, entry]) => path && !entry.dev);
  const texts = shipped.map(([path, { version }]) => {
    const file = readdirSync(join(here, path)).find((name) => /^licen[cs]e/i.test(name));
    const text = readFileSync(join(here, path, file), "utf8").replaceAll("\r\n", "\n");
    return `${path.split("node_modules/").pop()} ${version}\n\n${text.trim()}\n`;
  });
  return texts.join(`\n${"-".repeat(80)}\n\n`);
}

const results = await Promise.all([
  bundle({ index: "src/index.tsx" }, "esm"),
  bundle({ "layout.worker": "src/views/graph/layout.worker.ts" }, "iife"),
]);
const files = new Map(
  results.flatMap((result) => result.outputFiles.map((file) => [basename(file.path), file.text])),
);
files.set("THIRD_PARTY_LICENSES.txt", licences());

const gzipped = [...files]
  .filter(([name]) => name.endsWith(".js"))
  .reduce((sum, [, text]) => sum + gzipSync(text).length, 0);
console.log(`JavaScript: ${(gzipped / 1000).toFixed(1)} KB gzipped`);
if (gzipped > MAX_GZIPPED_SCRIPT_BYTES) {
  console.error(`That is over the budget of ${MAX_GZIPPED_SCRIPT_BYTES / 1000} KB.`);
  process.exit(1);
}

const present = existsSync(target) ? readdirSync(target) : [];
if (process.argv.includes("--check")) {
  const stale = [...new Set([...files.keys(), ...present])].filter(
    (name) =>
      !present.includes(name) ||
      readFileSync(join(target, name), "utf8").replaceAll("\r\n", "\n") !== files.get(name),
  );
  if (stale.length > 0) {
    console.error(`Stale in tb_layerlens/static: ${stale.join(", ")}. Run: npm run build`);
    process.exit(1);
  }
} else {
  mkdirSync(target, { recursive: true });
  for (const name of present) if (!files.has(name)) rmSync(join(target, name));
  for (const [name, text] of files) writeFileSync(join(target, name), text);
}
