// Reads a session from its end backwards, so that a long one opens as fast as a short one.

import { get, url } from "../lib/api.js";

const PAGE = 60;

export class History {
  #seen = new Set();
  #leftover = [];
  #after = { messages: undefined, runs: undefined };

  constructor(sessionId) {
    this.sessionId = sessionId;
  }

  get hasLoaded() {
    return this.#after.messages !== undefined;
  }

  get hasEarlier() {
    return Boolean(this.#after.messages);
  }

  /** The next older page, oldest message first. It never begins in the middle of a turn. */
  async earlier() {
    let [fetched, after, complete] = [this.#leftover, this.#after.messages, 0];
    do {
      const page = await this.#messages(after, PAGE);
      [fetched, after] = [[...fetched, ...page.items], page.next];
      const oldest = fetched.at(-1)?.run_id;
      complete = after
        ? fetched.findLastIndex((it) => it.role === "user" && (!oldest || it.run_id !== oldest)) + 1
        : fetched.length;
    } while (after && !complete);
    const runs =
      this.#after.runs === null ? { items: [], next: null } : await this.#runs(this.#after.runs, fetched.length);
    this.#after = { messages: after, runs: runs.next };
    this.#leftover = fetched.slice(complete);
    return { messages: this.#unseen(fetched.slice(0, complete)), runs: runs.items };
  }

  /** The messages stored since the last read, oldest first. */
  async later() {
    let [fetched, after] = [[], undefined];
    do {
      const page = await this.#messages(after, fetched.length ? PAGE : 10);
      [fetched, after] = [[...fetched, ...page.items], page.next];
    } while (after && !fetched.some(({ id }) => this.#seen.has(id)));
    const known = fetched.findIndex(({ id }) => this.#seen.has(id));
    const unseen = known < 0 ? fetched : fetched.slice(0, known);
    const runs = await this.#runs(undefined, unseen.length);
    return { messages: this.#unseen(unseen), runs: runs.items };
  }

  #unseen(messages) {
    for (const { id } of messages) this.#seen.add(id);
    return messages.toReversed();
  }

  #messages(after, limit) {
    return get(url`/sessions/${this.sessionId}/messages`, { order: "newest", after, limit });
  }

  /** Fetch enough runs to cover this many messages, and the runs queued behind them. */
  #runs(after, messages) {
    return get("/runs", { session_id: this.sessionId, after, limit: Math.min(messages + 10, 500) });
  }
}
