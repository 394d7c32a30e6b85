import type { ComponentChildren } from "preact";

interface Props {
  /** The pointer, as `clientX` and `clientY`. */
  x: number;
  y: number;
  children: ComponentChildren;
}

/** A read-out beside the pointer, on whichever side has room. */
export function Tooltip({ x, y, children }: Props) {
  const across =
    x < innerWidth * 0.6 ? { left: `${x + 14}px` } : { right: `${innerWidth - x + 14}px` };
  const down =
    y < innerHeight * 0.6 ? { top: `${y + 14}px` } : { bottom: `${innerHeight - y + 14}px` };
  return (
    <div class="tooltip" role="tooltip" style={{ ...across, ...down }}>
      {children}
    </div>
  );
}
