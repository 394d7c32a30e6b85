/** The inside of one group as bare geometry: all that the layout, and so the worker, knows. */

export type Point = [x: number, y: number];
export type Size = [width: number, height: number];

/** How far an edge that runs backwards keeps from the boxes it joins. */
export const HOOK = 9;

export interface LevelEdge {
  from: number;
  to: number;
  /** Where the edge meets an open group, from that group's centre; null leaves it to the layout. */
  fromX: number | null;
  toX: number | null;
}

/** Nodes are numbered through the members, then the entries, then the exits. */
export interface Level {
  members: Size[];
  /** How many ports on the top border, and on the bottom one. */
  entries: number;
  exits: number;
  edges: LevelEdge[];
  /** The screen that the level should fit. */
  frame: Size;
}

export interface LevelLayout {
  size: Size;
  /** By node: a member's top left corner, or a port's place. */
  places: Map<number, Point>;
  /** By edge; missing for one that was left out to keep the picture readable. */
  routes: Map<number, Point[]>;
}

/** One connected piece of a level, in rows from top to bottom. */
export interface Ranked {
  rows: { node: number; x: number; size: Size }[][];
  /** Each edge's x in every row from `row` down. */
  tracks: {
    edge: number;
    row: number;
    xs: number[];
    ends: [upper: number, lower: number];
    /** An edge that closes a cycle climbs beside its ends, and hooks round to them at these x. */
    hooks: [upper: number, lower: number] | null;
  }[];
}
