// Places a graph's nodes in ranks. `along` is the direction of flow, and `across` is at right angles to it.

const RANK_GAP = 18;
const NODE_GAP = 18;

/**
 * Boxes are `{id, length, breadth}`. Each edge has the size of its label, and gets a bend in every rank that it passes,
 * so that it runs around the boxes. Sets `along` and `across`, the centre, on boxes and bends, and returns the extent.
 */
export function layOut(boxes, edges) {
  const byId = new Map(boxes.map((box) => [box.id, Object.assign(box, { rank: 0, predecessors: [] })]));
  const order = flowOrder(boxes, edges);
  for (const edge of edges) {
    edge.isBack = order.indexOf(edge.source) >= order.indexOf(edge.target);
    [edge.first, edge.last] = (edge.isBack ? [edge.target, edge.source] : [edge.source, edge.target]).map((id) =>
      byId.get(id),
    );
  }
  // Two ranks apart, which leaves one for the labels.
  for (const id of order)
    for (const { first, last } of edges)
      if (first.id === id && first !== last) last.rank = Math.max(last.rank, first.rank + 2);
  const ranks = [];
  for (const item of [...boxes, ...edges.flatMap(bendsOf)]) (ranks[item.rank] ??= []).push(item);
  return place(ranks.filter(Boolean));
}

/** The ids in topological order, ignoring edges that close a loop. */
function flowOrder(boxes, edges) {
  const [seen, order] = [new Set(), []];
  const visit = (id) => {
    if (seen.has(id)) return;
    seen.add(id);
    for (const edge of edges) if (edge.source === id) visit(edge.target);
    order.unshift(id);
  };
  boxes.forEach((box) => visit(box.id));
  return order;
}

function bendsOf(edge) {
  const { first, last } = edge;
  edge.bends = [{ rank: first.rank + 1, length: edge.length, breadth: edge.breadth, predecessors: [first] }];
  for (let rank = first.rank + 2; rank < last.rank; rank++)
    edge.bends.push({ rank, length: 0, breadth: 0, predecessors: [edge.bends.at(-1)] });
  if (first !== last) last.predecessors.push(edge.bends.at(-1));
  return edge.bends;
}

function place(ranks) {
  const breadthOf = (rank) => rank.reduce((sum, item) => sum + item.breadth + NODE_GAP, -NODE_GAP);
  const breadth = Math.max(...ranks.map(breadthOf));
  const barycenter = ({ predecessors }) =>
    predecessors.reduce((sum, item) => sum + item.across, 0) / (predecessors.length || 1);
  let along = 0;
  for (const rank of ranks) {
    const length = Math.max(...rank.map((item) => item.length));
    let across = (breadth - breadthOf(rank)) / 2;
    for (const item of rank.sort((one, other) => barycenter(one) - barycenter(other))) {
      Object.assign(item, { along: along + length / 2, across: across + item.breadth / 2, rankLength: length });
      across += item.breadth + NODE_GAP;
    }
    along += length + RANK_GAP;
  }
  return { length: along - RANK_GAP, breadth };
}
