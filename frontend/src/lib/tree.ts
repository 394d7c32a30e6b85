/** Layer names as a tree of their paths, flattened to the rows that show. */

export interface TreeRow {
  path: string;
  label: string;
  depth: number;
  /** The layers at and below this row. */
  members: string[];
  isLayer: boolean;
  isGroup: boolean;
}

// A name can hold hundreds of slashes; past this depth the rest is one label.
const DEEPEST = 12;

interface Branch {
  row: TreeRow;
  children: Branch[];
}

/** Rows in the order of `names`, each group where its first member is. */
export function treeRows(names: readonly string[], closed: ReadonlySet<string>): TreeRow[] {
  const roots: Branch[] = [];
  const branches = new Map<string, Branch>();
  for (const name of names) {
    const parts = name.split("/");
    if (parts.length > DEEPEST) parts.push(parts.splice(DEEPEST - 1).join("/"));
    let siblings = roots;
    parts.forEach((label, depth) => {
      const path = parts.slice(0, depth + 1).join("/");
      let branch = branches.get(path);
      if (!branch) {
        const row = { path, label, depth, members: [], isLayer: false, isGroup: false };
        branch = { row, children: [] };
        branches.set(path, branch);
        siblings.push(branch);
      }
      branch.row.members.push(name);
      branch.row[path === name ? "isLayer" : "isGroup"] = true;
      siblings = branch.children;
    });
  }
  const flatten = ({ row, children }: Branch): TreeRow[] =>
    closed.has(row.path) ? [row] : [row, ...children.flatMap(flatten)];
  return roots.flatMap(flatten);
}

/** A test for whether a text holds every word of `search`, in any case. */
export function matcher(search: string): (text: string) => boolean {
  const words = search.toLowerCase().split(/\s+/).filter(Boolean);
  return (text) => words.every((word) => text.toLowerCase().includes(word));
}
