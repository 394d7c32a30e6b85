/** What the graph routes answer; docs/graph.md describes each field. */
import type { Shape } from "../../lib/format";
import type { DiagramColumns } from "../../lib/graph/diagram";

export interface Trace {
  step: number;
  function: string;
  ops: number;
  signature: string;
  has_graph: boolean;
}

export interface Outline {
  /** Changes with the layer graph; empty when there is none. */
  layers: string;
  traces: Trace[];
}

export interface LayerFacts {
  name: string;
  class_name: string;
  config: Record<string, unknown>;
  weights: { name: string; shape: Shape; dtype: string; trainable: boolean }[];
  calls: { name: string; input_shapes: Shape[]; output_shapes: Shape[]; outputs: string[] }[];
}

export interface GraphAnswer extends DiagramColumns {
  layers?: LayerFacts[];
}

export interface GraphFile {
  id: string;
  kind: "saved_model" | "meta" | "graph_def" | "trace";
  tag: string;
  step: number | null;
}

export interface GraphFiles {
  files: GraphFile[];
  complete: boolean;
}

export interface OpFacts {
  name: string;
  type: string;
  device: string;
  attributes: Record<string, string>;
  inputs: { op: number; name: string; shape: string; value: string | null }[];
  after: string[];
  outputs: string[];
}
