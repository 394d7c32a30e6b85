import { Empty } from "../../charts/controls";

export function TensorsView() {
  return <Empty title="No tensors" />;
}
