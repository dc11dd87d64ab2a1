// What a run's checkpoints say of its steps. A step is named "graph/step", as in a breakpoint.

const BY_URGENCY = ["paused", "running", "waiting", "failed", "cancelled", "completed"];

/** In a map, a checkpoint's path ends in its step, the number of the visit and the number of the item. */
const itemOf = ({ path }) => path.match(/\/[^/:]*:\d+:(\d+)$/)?.[1];

const stepOf = ({ graph, step }) => `${graph}/${step}`;

/** For each step, the `status` that matters most among the items of its last round, and a `note` for its box. */
export function stepStates(checkpoints) {
  const visits = Map.groupBy(checkpoints, stepOf);
  return new Map([...visits].map(([step, all]) => [step, stateOf(all)]));
}

function stateOf(visits) {
  const rounds = visits.at(-1).visit;
  const last = visits.filter(({ visit }) => visit === rounds);
  const status = BY_URGENCY.find((status) => last.some((visit) => visit.status === status));
  const failed = last.filter((visit) => visit.status === "failed").length;
  const notes = [
    rounds > 1 && `round ${rounds}`,
    failed > 0 && (last.length > 1 ? `${failed} of ${last.length} failed` : "failed"),
    status === "cancelled" && "cancelled",
  ];
  return { status, note: notes.filter(Boolean).join(", ") };
}

/** Each checkpoint's name by its path. It is numbered if its step ran more than once. */
export function visitNames(checkpoints) {
  const looped = new Set(checkpoints.filter(({ visit }) => visit > 1).map(stepOf));
  return new Map(
    checkpoints.map((checkpoint) => {
      const item = itemOf(checkpoint);
      const name = [checkpoint.step, looped.has(stepOf(checkpoint)) && `round ${checkpoint.visit}`, item && `item ${item}`];
      return [checkpoint.path, name.filter(Boolean).join(" · ")];
    }),
  );
}
