// A session's turns in order. Stored messages and live events may overlap, and each item is still shown once.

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

export const hasEnded = (run) => ["completed", "failed", "cancelled"].includes(run.status);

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

  /** The run that the Stop button cancels. */
  get active() {
    const unfinished = [...this.#runs.values()].filter((run) => !hasEnded(run));
    return unfinished.find((run) => run.status !== "queued") ?? unfinished[0];
  }

  /** Show a page of the history. With `isEarlier` it goes before what is already shown. */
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
    for (const run of runs.toReversed()) this.update(run, !hasEnded(run) || (!before && run === runs[0] && run.error));
    for (const child of children) {
      const parent = this.#turns.get(child.metadata.run_id);
      if (parent) this.#members.add(child, parent);
    }
  }

  /** Merge changes into a run's known state. With `isShown` the run gets a turn even if it has no message yet. */
  update(changes, isShown) {
    const known = this.#runs.get(changes.run_id);
    const run = { ...known, ...changes, ...(known && hasEnded(known) && { status: known.status, error: known.error }) };
    this.#runs.set(run.run_id, run);
    if (isShown) this.#turn(run.run_id).showPendingPrompt(run.prompt);
    this.#renderFooter(run.run_id);
  }

  handle(event) {
    const status = STATUS_AFTER[event.type];
    if (status) {
      this.#current = this.#turn(event.run_id);
      this.update({ run_id: event.run_id, status, error: event.error, ...(event.node && { agent: event.node }) });
      if (hasEnded({ status })) this.#members.close();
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
      this.#renderFooter(key);
    }
    return this.#turns.get(key);
  }

  #renderFooter(key) {
    const [turn, run] = [this.#turns.get(key), this.#runs.get(key)];
    const state = run && `${run.status} ${run.origin} ${run.ended_at}`;
    if (!turn || !run || turn.footer.dataset.state === state) return;
    turn.footer.dataset.state = state;
    turn.setCallStatuses(hasEnded(run) ? "unfinished" : run.status);
    fill(turn.footer, outcome(run, this.ratings));
  }
}
