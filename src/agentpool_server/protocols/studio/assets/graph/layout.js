// Places a graph's steps and edges with dagre. A nested graph is placed first, and gives its step a size.

import { Graph, layout } from "../vendor/dagre/dagre.esm.js";

const PADDING = 12;
const TITLE = 36;
const LOOP = 20;

const widthOf = (text, min, max) => Math.min(Math.max(text.length * 7.5 + min / 2, min), max);

/** `{name, width, height, boxes, lines}`, where `x` and `y` are centres. `direction` is "LR" or "TB". */
export function layOut({ nodes, edges }, name, direction) {
  const graph = new Graph({ multigraph: true }).setGraph({ rankdir: direction, nodesep: 20, ranksep: 36, edgesep: 16 });
  const boxes = nodes.map((node) => ({ node, ...sizeOf(node, direction) }));
  const lines = edges.map((edge) => ({
    edge,
    ...(edge.label && { width: widthOf(edge.label, 24, 160), height: 20, labelpos: "c" }),
  }));
  // A step's id may be any word, such as "constructor", so dagre gets numbers.
  const ids = new Map(nodes.map(({ id }, index) => [id, String(index)]));
  for (const box of boxes) graph.setNode(ids.get(box.node.id), box);
  lines.forEach((line, index) => graph.setEdge(ids.get(line.edge.source), ids.get(line.edge.target), line, `e${index}`));
  layout(graph);
  for (const line of lines)
    if (line.edge.source === line.edge.target) Object.assign(line, loopAt(graph.node(ids.get(line.edge.source)), line, direction));
  const { width, height } = graph.graph();
  return { name, width, height, boxes, lines };
}

/** dagre leaves room for an edge from a step to itself, but its points do not return to the step. */
function loopAt(box, { width = 0, height = 0 }, direction) {
  const at = (along, away) =>
    direction === "LR" ? { x: box.x + along, y: box.y + box.height / 2 + away } : { x: box.x + box.width / 2 + away, y: box.y + along };
  const side = LOOP * 0.7;
  const label = at(0, LOOP + 2 + (direction === "LR" ? height : width) / 2);
  return { ...label, points: [at(side, 0), at(side, LOOP), at(-side, LOOP), at(-side, 0)] };
}

function sizeOf({ kind, label, agent, graph }, direction) {
  if (kind !== "step") return { width: 12, height: 12 };
  const width = Math.max(widthOf(label, 112, 200), widthOf(agent ?? "", 112, 200));
  if (!graph) return { width, height: 48 };
  const inner = layOut(graph, agent, direction);
  return { inner, width: Math.max(inner.width + 2 * PADDING, width), height: inner.height + TITLE + PADDING };
}

/** The SVG path of a line, rounded at its bends. */
export function pathOf([first, ...rest]) {
  const curves = rest.slice(0, -1).map(({ x, y }, index) => {
    const next = rest[index + 1];
    return `Q${x},${y} ${(x + next.x) / 2},${(y + next.y) / 2}`;
  });
  return `M${first.x},${first.y} ${curves.join(" ")} L${rest.at(-1).x},${rest.at(-1).y}`;
}
