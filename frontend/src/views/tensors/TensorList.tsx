/** Every tensor of a source with its statistics. Only the lines in sight are rendered. */
import { useLayoutEffect, useMemo, useState } from "preact/hooks";
import { type Params, routeUrl } from "../../api/client";
import { Select } from "../../charts/controls";
import { useSize } from "../../charts/useSize";
import { formatBytes, formatCompact, formatCount, plural } from "../../lib/format";
import { KIND_LABELS } from "../../lib/metrics";
import {
  brokenCount,
  type Column,
  type Item,
  type Line,
  matching,
  type Order,
  type Row,
  sectionLines,
  tensorLines,
  totalSize,
} from "../../lib/tensors/list";
import { STATUS_WORDS, TensorLine } from "./TensorLine";
import "./list.css";

const LINE_PIXELS = 24;
const COLUMNS: readonly (readonly [Column, label: string, meaning: string])[] = [
  ["name", "Name", "Sort by name"],
  ["size", "Size", "Number of values"],
  ["spread", "Spread", "Standard deviation"],
  ["zeros", "Zeros", "Share of exact zeros"],
  ["broken", "NaN, ∞", "Number of values that are not finite"],
  ["change", "Change", "The norm of the difference over the norm of the reference"],
];
const KINDS: Record<string, string> = {
  ...KIND_LABELS,
  optimizer: "Optimizer state",
  metric: "Metrics",
  other: "Other",
};

interface Props {
  items: Item[];
  selected: Row;
  onPick(row: Row): void;
  /** A run's kinds are shown one at a time; a checkpoint's other roles are folded below. */
  kinds: string[];
  source: Params;
  comparing: boolean;
}

export function TensorList({ items, selected, onPick, kinds, source, comparing }: Props) {
  const [search, setSearch] = useState("");
  const [order, setOrder] = useState<Order>({ column: null, descending: false });
  const [opened, setOpened] = useState<Record<string, boolean>>({});
  const [scroller, { height }] = useSize();
  const [top, setTop] = useState(0);

  const isRun = kinds.length > 0;
  const kind = isRun ? selected.kind : "weight";
  const [main, lines] = useMemo(() => {
    const found = matching(items, search);
    const main = found.filter(({ row }) => row.kind === kind);
    const rest = isRun ? [] : found.filter(({ row }) => row.kind !== kind);
    const isOpen = (role: string) => opened[role] ?? (main.length === 0 || role === selected.kind);
    return [main, [...tensorLines(main, order), ...sectionLines(rest, order, isOpen)]];
  }, [items, search, order, opened, kind, selected.kind]);

  useLayoutEffect(() => {
    const at = lines.findIndex((line) => line.type === "tensor" && line.item.row === selected);
    const offset = at * LINE_PIXELS - top;
    if (at >= 0 && height > 0 && (offset < 0 || offset > height - 2 * LINE_PIXELS)) {
      scroller.current?.scrollTo({ top: at * LINE_PIXELS - height / 2 });
    }
  }, [selected.key, height > 0]);

  const sortBy = (column: Column) => {
    const descending = column !== "name";
    if (order.column !== column) setOrder({ column, descending });
    else if (order.descending === descending) setOrder({ column, descending: !descending });
    else setOrder({ column: null, descending: false });
    scroller.current?.scrollTo({ top: 0 });
  };
  const step = (event: KeyboardEvent) => {
    const by = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!by) return;
    event.preventDefault();
    const rows = lines.flatMap((line) =>
      line.type === "tensor" && line.item.change?.key !== null ? [line.item.row] : [],
    );
    onPick(rows[rows.indexOf(selected) + by] ?? selected);
  };
  const draw = (line: Line) => {
    if (line.type === "tensor") {
      return <TensorLine {...line} selected={line.item.row === selected} onPick={onPick} />;
    }
    if (line.type === "layer") {
      return (
        <div class="tensor-line tensor-layer" title={line.label}>
          <span class="tensor-name">
            <span>
              <bdi>{line.label}</bdi>
            </span>
          </span>
          <span>
            {formatCompact(line.size)} {line.size === 1 ? "value" : "values"}
          </span>
        </div>
      );
    }
    const toggle = () => setOpened({ ...opened, [line.kind]: !line.open });
    return (
      <button type="button" class="tensor-section" aria-expanded={line.open} onClick={toggle}>
        {line.open ? "▾" : "▸"} {KINDS[line.kind]} ({formatCount(line.count)})
      </button>
    );
  };

  const state = comparing ? "comparing" : items.some(({ change }) => change) ? "" : "uncompared";
  const first = Math.max(0, Math.min(Math.floor(top / LINE_PIXELS), lines.length - 1) - 10);
  return (
    <section class={`tensor-list ${state}`} aria-label="Tensors">
      <div class="toolbar">
        <input
          type="search"
          placeholder="Search tensors"
          aria-label="Search tensors"
          value={search}
          onInput={(event) => setSearch(event.currentTarget.value)}
        />
        {isRun && (
          <Select
            label="Kind"
            value={kind}
            options={kinds.map((one) => [one, KINDS[one] ?? one] as const)}
            onChange={(wanted) => onPick({ ...selected, kind: wanted })}
          />
        )}
        <a class="button" href={routeUrl("tensors/download", source)} download>
          List as CSV
        </a>
      </div>
      {/* biome-ignore lint/a11y/noStaticElementInteractions: the keys come from the buttons within */}
      <div
        ref={scroller}
        class="tensor-lines"
        onScroll={(event) => setTop(event.currentTarget.scrollTop)}
        onKeyDown={step}
      >
        <div class="tensor-line tensor-columns">
          {COLUMNS.map(([column, label, meaning]) => (
            <button
              key={column}
              type="button"
              title={meaning}
              aria-pressed={order.column === column}
              onClick={() => sortBy(column)}
            >
              {order.column === column && (order.descending ? "↓" : "↑")}
              {label}
            </button>
          ))}
        </div>
        <div
          style={{
            height: `${lines.length * LINE_PIXELS}px`,
            paddingTop: `${first * LINE_PIXELS}px`,
          }}
        >
          {lines.slice(first, first + height / LINE_PIXELS + 20).map((line, at) => (
            <div key={first + at}>{draw(line)}</div>
          ))}
        </div>
        {lines.length === 0 && <p class="muted">No tensor matches.</p>}
      </div>
      <Totals items={main} comparing={comparing} />
    </section>
  );
}

function Totals({ items, comparing }: { items: Item[]; comparing: boolean }) {
  const held = items.filter(({ change }) => change?.key !== null);
  const bytes = held.reduce((sum, { row }) => sum + row.bytes, 0);
  const broken = held.filter(brokenCount).length;
  const statuses = Object.entries(STATUS_WORDS).flatMap(([status, word]) => {
    const count = items.filter(({ change }) => change?.status === status).length;
    return count ? [`${formatCount(count)} ${word}`] : [];
  });
  return (
    <footer class="tensor-totals">
      <span>
        {plural(held.length, "tensor")}, {plural(totalSize(held), "value")}, {formatBytes(bytes)}
      </span>
      {broken > 0 && <span class="chip error">{formatCount(broken)} with NaN or ∞</span>}
      <span class="muted">{comparing ? "Comparing…" : statuses.join(", ")}</span>
      {statuses.length > 0 && held[0]?.row.kind.startsWith("activation") && (
        <span class="muted">(each step has its own batch)</span>
      )}
    </footer>
  );
}
