import { Segmented } from "../charts/controls";
import { chosen, select } from "../state/selection";
import { GraphView } from "../views/graph/GraphView";
import { TensorsView } from "../views/tensors/TensorsView";
import "./shell.css";

export function App() {
  const view = chosen.view.value === "graph" ? "graph" : "tensors";
  const options = [
    ["tensors", "Tensors"],
    ["graph", "Graph"],
  ] as const;
  return (
    <div class="app">
      <header>
        <Segmented
          label="View"
          value={view}
          options={options}
          onChange={(view) => select({ view })}
        />
      </header>
      <main>{view === "graph" ? <GraphView /> : <TensorsView />}</main>
    </div>
  );
}
