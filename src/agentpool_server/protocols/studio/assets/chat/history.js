// A session's stored messages and runs. They are read from the end, so a long session opens as fast as a short one.

import { get, url } from "../lib/api.js";

const PAGE = 60;

export const hasEnded = (run) => ["completed", "failed", "cancelled"].includes(run.status);

export class History {
  /** Oldest first. They never begin in the middle of a turn. */
  messages = [];
  #leftover = [];
  #after = { messages: undefined, runs: undefined };
  #unfinishedRuns = new Set();

  constructor(sessionId) {
    this.sessionId = sessionId;
  }

  get hasLoaded() {
    return this.#after.messages !== undefined;
  }

  get hasEarlier() {
    return Boolean(this.#after.messages);
  }

  /** Read the next older page. Returns its runs, the newest first. */
  async readEarlier() {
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
    this.messages = [...fetched.slice(0, complete).reverse(), ...this.messages];
    return runs.items;
  }

  /** Read the new messages, and again those that may have been revised or replaced since. Returns their runs. */
  async readLater() {
    const lastRun = this.messages.at(-1)?.run_id;
    const mayChange = ({ run_id }) => run_id && (run_id === lastRun || this.#unfinishedRuns.has(run_id));
    const firstChanging = this.messages.findIndex(mayChange);
    // Reading stops at one of these. The oldest always counts, since what is before it has not been asked for.
    const settled = this.messages.slice(0, firstChanging < 0 ? undefined : Math.max(firstChanging, 1));
    const positions = new Map(settled.map(({ id }, index) => [id, index]));
    const isUnchanged = (index, replaced) => index === 0 || settled[index].replaced === replaced;
    let [fetched, after, known] = [[], undefined, -1];
    do {
      const page = await this.#messages(after, fetched.length ? PAGE : 20);
      [fetched, after] = [[...fetched, ...page.items], page.next];
      known = fetched.findIndex(({ id, replaced }) => positions.has(id) && isUnchanged(positions.get(id), replaced));
    } while (after && known < 0);
    const fresh = known < 0 ? fetched : fetched.slice(0, known + 1);
    const runs = await this.#runs(undefined, fresh.length);
    if (known < 0) [this.#after.messages, this.#leftover] = [null, []];
    this.messages = [...settled.slice(0, positions.get(fetched[known]?.id) ?? 0), ...fresh.reverse()];
    return runs.items;
  }

  #messages(after, limit) {
    return get(url`/sessions/${this.sessionId}/messages`, { order: "newest", after, limit });
  }

  /** Fetch enough runs to cover this many messages, and the runs queued behind them. */
  async #runs(after, messages) {
    const page = await get("/runs", { session_id: this.sessionId, after, limit: Math.min(messages + 10, 500) });
    for (const run of page.items) this.#unfinishedRuns[hasEnded(run) ? "delete" : "add"](run.run_id);
    return page;
  }
}
