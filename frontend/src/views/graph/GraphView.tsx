import { Empty } from "../../charts/controls";

export function GraphView() {
  return <Empty title="No graph" />;
}
