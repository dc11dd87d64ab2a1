// A session's turns in order. Stored messages and live events may overlap in any way: each thing is shown once.

import { fill, h } from "../lib/dom.js";
import { Members } from "./members.js";
import { outcome } from "./outcome.js";
import { Turn } from "./turn.js";

const STATUS_AFTER = {
  run_started: "running",
  run_resumed: "running",
  run_waiting: "waiting",
  run_completed: "completed",
  run_failed: "failed",
  run_cancelled: "cancelled",
};

export const isOver = (run) => ["completed", "failed", "cancelled"].includes(run.status);

export class Thread {
  element = h(".thread", { role: "log", "aria-label": "Conversation", "aria-live": "off" });
  #turns = new Map();
  #runs = new Map();
  #answered = new WeakSet();
  #members = new Members();
  #current = null;

  constructor(sessionId, ratings) {
    this.sessionId = sessionId;
    this.ratings = ratings;
  }

  /** The run that Stop would stop. */
  get active() {
    const unfinished = [...this.#runs.values()].filter((run) => !isOver(run));
    return unfinished.find((run) => run.status !== "queued") ?? unfinished[0];
  }

  /** A stretch of the history. With `isEarlier` it goes before what is shown. */
  show({ messages, runs }, children, isEarlier) {
    const before = isEarlier ? this.element.firstChild : null;
    let turn;
    for (const message of messages) {
      // A fork's messages belong to no run.
      const key = message.run_id ?? (message.role === "user" || !turn ? message.id : null);
      turn = key ? this.#turn(key, before) : turn;
      turn.show(message, !this.#answered.has(turn));
      if (message.role !== "user") this.#answered.add(turn);
    }
    for (const run of runs.toReversed()) this.update(run, !isOver(run) || (!before && run === runs[0] && run.error));
    for (const child of children) {
      const parent = this.#turns.get(child.metadata.run_id);
      if (parent) this.#members.add(child, parent);
    }
  }

  /** Take in how a run stands. With `isShown` it gets a turn even though it has no message yet. */
  update(news, isShown) {
    const known = this.#runs.get(news.run_id);
    const run = { ...known, ...news, ...(known && isOver(known) && { status: known.status, error: known.error }) };
    this.#runs.set(run.run_id, run);
    if (isShown) this.#turn(run.run_id).expect(run.prompt);
    this.#conclude(run.run_id);
  }

  handle(event) {
    const status = STATUS_AFTER[event.type];
    if (status) {
      this.#current = this.#turn(event.run_id);
      this.update({ run_id: event.run_id, status, error: event.error, ...(event.node && { agent: event.node }) });
      if (isOver({ status })) this.#members.close();
      return true;
    }
    const turn = event.session_id === this.sessionId ? this.#current : this.#members.turnOf(event.session_id);
    if (event.child_session_id && turn) this.#members.handle(event, turn);
    else turn?.handle(event);
    return false;
  }

  dropUnfinished() {
    for (const turn of [...this.#turns.values(), ...this.#members.turns()]) turn.dropUnfinished();
  }

  #turn(key, before = null) {
    if (!this.#turns.has(key)) {
      this.element.insertBefore(this.#turns.set(key, new Turn()).get(key).element, before);
      this.#conclude(key);
    }
    return this.#turns.get(key);
  }

  #conclude(key) {
    const [turn, run] = [this.#turns.get(key), this.#runs.get(key)];
    const state = run && `${run.status} ${run.origin} ${run.ended_at}`;
    if (!turn || !run || turn.footer.dataset.state === state) return;
    turn.footer.dataset.state = state;
    turn.markCalls(isOver(run) ? "unfinished" : run.status);
    fill(turn.footer, outcome(run, this.ratings));
  }
}
