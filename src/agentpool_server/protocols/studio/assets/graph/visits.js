// What a run's checkpoints say of its steps. A step is named "graph/step", as in a breakpoint.

const BY_URGENCY = ["paused", "running", "waiting", "failed", "cancelled", "completed"];

/** A checkpoint's path ends in its step, the number of the visit and, in a map, the number of the item. */
function numbersOf(path) {
  const [, round, item] = path.match(/\/[^/:]*:(\d+)(?::(\d+))?$/) ?? [];
  return { round: Number(round ?? 1), item };
}

const stepOf = ({ graph, step }) => `${graph}/${step}`;

/** For each step, the `status` that matters most among the items of its last round, and a `note` for its box. */
export function stepStates(checkpoints) {
  const visits = Map.groupBy(checkpoints, stepOf);
  return new Map([...visits].map(([step, all]) => [step, stateOf(all)]));
}

function stateOf(visits) {
  const rounds = numbersOf(visits.at(-1).path).round;
  const last = visits.filter(({ path }) => numbersOf(path).round === rounds);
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
  const looped = new Set(checkpoints.filter(({ path }) => numbersOf(path).round > 1).map(stepOf));
  return new Map(
    checkpoints.map((checkpoint) => {
      const { round, item } = numbersOf(checkpoint.path);
      const name = [checkpoint.step, looped.has(stepOf(checkpoint)) && `round ${round}`, item && `item ${item}`];
      return [checkpoint.path, name.filter(Boolean).join(" · ")];
    }),
  );
}
