import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";

interface Props {
  label: string;
  /** Whether a link or a click led to this card; it is then marked and brought into view. */
  wanted: boolean;
  children: ComponentChildren;
}

/** Mounts its charts, and so asks for their data, only once it is in sight. */
export function Card({ label, wanted, children }: Props) {
  const card = useRef<HTMLElement>(null);
  const [seen, setSeen] = useState(false);
  useLayoutEffect(() => {
    if (wanted) card.current?.scrollIntoView({ block: "nearest" });
  }, [wanted]);
  useLayoutEffect(() => {
    if (!card.current) return;
    if (card.current.getBoundingClientRect().top < innerHeight) return setSeen(true);
    const observer = new IntersectionObserver((entries) => {
      if (entries.some((entry) => entry.isIntersecting)) setSeen(true);
    });
    observer.observe(card.current);
    return () => observer.disconnect();
  }, []);
  return (
    <section
      ref={card}
      class={wanted ? "card layer-card wanted" : "card layer-card"}
      aria-label={label}
    >
      {seen && children}
    </section>
  );
}
