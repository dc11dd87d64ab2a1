// Reads a session from its end backwards, so that a long one opens as fast as a short one.

import { at, get } from "../lib/api.js";

const PAGE = 60;

export class History {
  #seen = new Set();
  #held = [];
  #after = { messages: undefined, runs: undefined };

  constructor(sessionId) {
    this.sessionId = sessionId;
  }

  get isBegun() {
    return this.#after.messages !== undefined;
  }

  get hasEarlier() {
    return Boolean(this.#after.messages);
  }

  /** The next stretch towards the start, the oldest first. It begins with a whole turn. */
  async earlier() {
    let [fetched, after, whole] = [this.#held, this.#after.messages, 0];
    do {
      const page = await this.#messages(after, PAGE);
      [fetched, after] = [[...fetched, ...page.items], page.next];
      const oldest = fetched.at(-1)?.run_id;
      whole = after
        ? fetched.findLastIndex((it) => it.role === "user" && (!oldest || it.run_id !== oldest)) + 1
        : fetched.length;
    } while (after && !whole);
    const runs =
      this.#after.runs === null ? { items: [], next: null } : await this.#runs(this.#after.runs, fetched.length);
    this.#after = { messages: after, runs: runs.next };
    this.#held = fetched.slice(whole);
    return { messages: this.#unseen(fetched.slice(0, whole)), runs: runs.items };
  }

  /** What was stored since the last reading, the oldest first. */
  async later() {
    let [fetched, after] = [[], undefined];
    do {
      const page = await this.#messages(after, fetched.length ? PAGE : 10);
      [fetched, after] = [[...fetched, ...page.items], page.next];
    } while (after && !fetched.some(({ id }) => this.#seen.has(id)));
    const known = fetched.findIndex(({ id }) => this.#seen.has(id));
    const fresh = known < 0 ? fetched : fetched.slice(0, known);
    const runs = await this.#runs(undefined, fresh.length);
    return { messages: this.#unseen(fresh), runs: runs.items };
  }

  #unseen(messages) {
    for (const { id } of messages) this.#seen.add(id);
    return messages.toReversed();
  }

  #messages(after, limit) {
    return get(at`/sessions/${this.sessionId}/messages`, { order: "newest", after, limit });
  }

  /** Enough for so many messages, and for runs that are queued behind them. */
  #runs(after, messages) {
    return get("/runs", { session_id: this.sessionId, after, limit: Math.min(messages + 10, 500) });
  }
}
