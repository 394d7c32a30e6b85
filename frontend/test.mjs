// Runs every src/**/*.test.ts under Node's test runner, which cannot read TypeScript itself.
import { spawnSync } from "node:child_process";
import { readdirSync, rmSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { build } from "esbuild";

const here = fileURLToPath(new URL(".", import.meta.url));
const outdir = join(here, "node_modules", ".cache", "tests");
const find = (folder, ending) =>
  readdirSync(folder, { recursive: true })
    .filter((name) => name.endsWith(ending))
    .map((name) => join(folder, name));

rmSync(outdir, { recursive: true, force: true });
await build({
  entryPoints: find(join(here, "src"), ".test.ts"),
  outdir,
  outExtension: { ".js": ".mjs" },
  bundle: true,
  format: "esm",
  platform: "node",
  sourcemap: "inline",
});
const flags = ["--enable-source-maps", "--test", "--test-reporter=spec"];
const { status } = spawnSync(process.execPath, [...flags, ...find(outdir, ".mjs")], {
  stdio: "inherit",
});
process.exit(status ?? 1);
