// All that is known of an open session, from its stored history and its live events. Views only read it.

import { get, getAll, post, send, url } from "../lib/api.js";
import { coalesced } from "../lib/data.js";
import { follow } from "../lib/stream.js";
import { hasEnded, History } from "./history.js";
import { StreamedMessages } from "./streamed.js";

const STATUS_AFTER = {
  run_started: "running",
  run_resumed: "running",
  run_waiting: "waiting",
  run_completed: "completed",
  run_failed: "failed",
  run_cancelled: "cancelled",
};

/** Dispatches `change` at most once a frame, and `activity` when a run starts, waits or ends. */
export class Conversation extends EventTarget {
  /** Why it can no longer be followed. */
  error = null;
  /** By run id, like `plans` and the user's own `feedback`. */
  runs = new Map();
  plans = new Map();
  feedback = new Map();
  /** By id, both open and closed. */
  interrupts = new Map();
  /** The members and subagents at any depth, by the id of their session. */
  members = new Map();
  /** The sessions that this one was forked from, the nearest first, and by id those of their runs that have ended. */
  sources = [];
  sourceRuns = new Map();
  /** The steering messages that this page has sent, as `{runId, text}`. */
  steering = [];
  #streamed = new StreamedMessages();
  #latestRun = null;
  #reading = Promise.resolve();
  #frame = 0;

  constructor({ id: sessionId, forked_from: source }, user) {
    super();
    Object.assign(this, { sessionId, user, isFork: Boolean(source), history: new History(sessionId) });
  }

  /** The run that the Stop button cancels. */
  get activeRun() {
    const unfinished = [...this.runs.values()].filter((run) => !hasEnded(run));
    const first = (status) => unfinished.find((run) => run.status === status);
    return first("running") ?? first("waiting") ?? first("queued");
  }

  get openInterrupts() {
    return [...this.interrupts.values()].filter(({ status }) => status === "open");
  }

  /** Each is `{key, run, messages}`. The messages that a fork copied are shown with their run in its source. */
  get turns() {
    const turns = new Map();
    const runOf = (key) => this.runs.get(key) ?? this.sourceRuns.get(key);
    const turnFor = (key) => turns.get(key) ?? turns.set(key, { key, run: runOf(key), messages: [] }).get(key);
    let turn;
    for (const message of this.#streamed.after(this.history.messages)) {
      const runId = message.run_id ?? message.source_run_id;
      if (runId || message.role === "user" || !turn) turn = turnFor(runId ?? message.id);
      turn.messages.push(message);
    }
    // A run has no message while it is queued, or if it failed at once. Ids sort by time.
    const isShown = (run) => !hasEnded(run) || (run.run_id === this.#latestRun && run.status !== "completed");
    for (const id of [...this.runs.keys()].sort()) if (isShown(this.runs.get(id))) turnFor(id);
    return [...turns.values()];
  }

  connect(signal) {
    const onOpen = () => {
      // The stream begins each unfinished run again from its start.
      for (const streamed of [this.#streamed, ...[...this.members.values()].map((it) => it.streamed)]) streamed.clear();
      return this.#queue(() => this.#readAll());
    };
    const onEvent = (event) => void this.#handle(event);
    follow(url`/sessions/${this.sessionId}/events`, { signal, onOpen, onEvent }).catch((error) => this.#fail(error));
  }

  /** After a transient failure the stream has broken too, and reconnecting reads again. */
  refresh = coalesced(() => this.#queue(() => this.#readNew()).catch((error) => error.isTransient || this.#fail(error)));

  readEarlier() {
    return this.#queue(async () => this.history.hasEarlier && this.#addRuns(await this.history.readEarlier()));
  }

  /** Read a member's stored messages. A long session has thousands, so a view calls this as one comes into sight. */
  async readMember(member) {
    try {
      const path = url`/sessions/${member.id}`;
      const [messages, { children }] = await Promise.all([getAll(`${path}/messages`), get(`${path}/lineage`)]);
      member.stored = messages;
      children.forEach((child) => this.#addStoredMember(child));
      const last = messages.at(-1);
      const hasAnswered = last?.role === "assistant" && last.status === "complete";
      if (!hasAnswered && !member.status) {
        const { spans } = await get(url`/runs/${member.runId}/timeline`);
        const span = spans.find((span) => span.session_id === member.id);
        if (!member.status) Object.assign(member, { status: span?.status, error: span?.error });
      }
    } catch (error) {
      member.error = error;
    }
    this.#changed();
  }

  /** Send a message to a run that is under way. */
  async steer(runId, { text, files, key }) {
    await post(url`/runs/${runId}/steer`, { input: text, files }, { headers: { "idempotency-key": key } });
    this.steering.push({ runId, text });
    this.#changed();
  }

  /** Change the user's feedback on a run. It is deleted once nothing is left of it. */
  async rate(runId, changes) {
    const { id, rating, comment, correction } = { ...this.feedback.get(runId), ...changes };
    if (rating ?? comment ?? correction) this.feedback.set(runId, await post("/feedback", { run_id: runId, ...changes }));
    else if (id) (await send("DELETE", url`/feedback/${id}`), this.feedback.delete(runId));
    this.#changed();
  }

  /** Reads run one at a time, so that an older one cannot overwrite a newer. */
  #queue(read) {
    return (this.#reading = this.#reading.catch(() => {}).then(read)).then(() => this.#changed());
  }

  async #readAll() {
    const query = { session_id: this.sessionId };
    const [{ children, ancestors }, feedback, ...interrupts] = await Promise.all([
      get(url`/sessions/${this.sessionId}/lineage`),
      getAll("/feedback", query),
      getAll("/interrupts", query),
      getAll("/interrupts", { ...query, status: "closed", kind: "approval" }),
    ]);
    children.forEach((child) => this.#addStoredMember(child));
    for (const entry of feedback) if (entry.user === this.user) this.feedback.set(entry.run_id, entry);
    interrupts.flat().forEach((interrupt) => this.#addInterrupt(interrupt));
    if (this.isFork) await Promise.all((this.sources = ancestors).map(({ id }) => this.#readSource(id)));
    await this.#readNew();
  }

  /** A fork copies only messages. Their runs, members and approvals stay in its source. */
  async #readSource(id) {
    const query = { session_id: id };
    const [{ children }, runs, approvals] = await Promise.all([
      get(url`/sessions/${id}/lineage`),
      getAll("/runs", query),
      getAll("/interrupts", { ...query, status: "closed", kind: "approval" }),
    ]);
    for (const child of children) this.#addStoredMember({ ...child, parent_id: this.sessionId });
    for (const run of runs.filter(hasEnded)) this.sourceRuns.set(run.run_id, run);
    approvals.forEach((approval) => this.#addInterrupt(approval));
  }

  async #readNew() {
    const ended = [...this.runs.values()].filter(hasEnded);
    const runs = await (this.history.hasLoaded ? this.history.readLater() : this.history.readEarlier());
    for (const run of ended) this.#streamed.dropRun(run.run_id);
    this.#latestRun = runs[0]?.run_id;
    this.#addRuns(runs);
  }

  /** An event and a read may cross, so a run that has ended stays so. */
  #addRuns(runs) {
    for (const run of runs) {
      const known = this.runs.get(run.run_id);
      const ending = known && hasEnded(known) && !hasEnded(run) && { status: known.status, error: known.error };
      this.runs.set(run.run_id, { ...known, ...run, ...ending });
    }
  }

  #addInterrupt(interrupt) {
    if (interrupt.status !== "open" || !this.interrupts.has(interrupt.id)) this.interrupts.set(interrupt.id, interrupt);
  }

  #addStoredMember({ id, agent, parent_id, metadata }) {
    this.#addMember({ id, agent, parentId: parent_id, runId: metadata.run_id, callId: metadata.call_id });
  }

  #addMember(fields) {
    if (!this.members.has(fields.id))
      this.members.set(fields.id, { ...fields, stored: [], streamed: new StreamedMessages() });
    return this.members.get(fields.id);
  }

  #handle(event) {
    const { type, session_id: sessionId, run_id: runId, error } = event;
    const status = STATUS_AFTER[type];
    if (status) {
      this.#addRuns([{ run_id: runId, status, error, ...(event.node && { agent: event.node }) }]);
      event.interrupts?.forEach((interrupt) => this.#addInterrupt(interrupt));
      this.dispatchEvent(new Event("activity"));
      this.refresh();
    } else if (type === "interrupt_closed") {
      this.#addInterrupt(event.interrupt);
    } else if (type === "run_steered") {
      this.refresh();
    } else if (type === "plan_updated") {
      this.plans.set(sessionId === this.sessionId ? runId : sessionId, event.entries);
    } else if (event.child_session_id) {
      const { child_session_id: id, node: agent, call_id: callId } = event;
      const member = this.#addMember({ id, agent, parentId: sessionId, runId, callId });
      Object.assign(member, { status: event.status ?? "running", error });
    } else {
      const streamed = sessionId === this.sessionId ? this.#streamed : this.members.get(sessionId)?.streamed;
      streamed?.handle(event);
    }
    this.#changed();
  }

  #fail(error) {
    this.error = error;
    this.#changed();
  }

  #changed() {
    this.#frame ||= requestAnimationFrame(() => {
      this.#frame = 0;
      this.dispatchEvent(new Event("change"));
    });
  }
}
