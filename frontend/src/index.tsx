import "./theme.css";
import { render as mount } from "preact";
import { App } from "./shell/App";
import { followReloads, followTheme } from "./state/host";

/** TensorBoard calls this in the tab's frame. */
export function render(): void {
  followTheme();
  followReloads(() => true);
  const styles = document.createElement("link");
  styles.rel = "stylesheet";
  styles.href = "./static/index.css";
  styles.onload = () => mount(<App />, document.body);
  document.head.append(styles);
}
