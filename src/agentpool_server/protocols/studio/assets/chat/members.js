// The members and subagents of a session's runs, each in a column of its own.

import { get, getAll, url } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { errorNotice } from "../lib/states.js";
import { badge } from "../lib/widgets.js";
import { Turn } from "./turn.js";

export class Members {
  #columns = new Map();
  #unread = new WeakMap();
  // A long session has thousands, so a column is read only when it comes into view.
  #observer = new IntersectionObserver((entries) => {
    for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
      this.#observer.unobserve(target);
      this.#read(this.#unread.get(target));
    }
  });

  turnOf(sessionId) {
    return this.#columns.get(sessionId)?.turn;
  }

  *turns() {
    for (const column of this.#columns.values()) yield column.turn;
  }

  /** Add a stored child session to a turn. */
  add(session, parent) {
    const column = this.#column(session.id, session.agent, parent, session.metadata.call_id);
    if (column.isComplete) return;
    this.#unread.set(column.element, column);
    this.#observer.observe(column.element);
  }

  handle(event, parent) {
    const column = this.#column(event.child_session_id, event.node, parent, event.call_id);
    const status = event.status ?? "running";
    column.isComplete = status === "completed";
    column.status = status;
    fill(column.state, status !== "completed" && badge(status));
    fill(column.turn.footer, event.error && errorNotice(event.error.message));
    column.turn.setCallStatuses(status);
  }

  /** Mark running and waiting members as unfinished, once their run has ended. */
  close() {
    for (const column of this.#columns.values()) {
      if (column.status !== "running" && column.status !== "waiting") continue;
      column.status = null;
      column.turn.setCallStatuses("unfinished");
      fill(column.state);
    }
  }

  #column(id, name, parent, callId) {
    if (!this.#columns.has(id)) {
      const [turn, state] = [new Turn(), h("span")];
      const element = h("section.member", { "aria-label": name }, h("header", h("strong", name), state), turn.element);
      this.#columns.set(id, { id, turn, state, element });
      parent.addMember(element, callId);
    }
    return this.#columns.get(id);
  }

  async #read(column) {
    try {
      const reading = [getAll(url`/sessions/${column.id}/messages`), get(url`/sessions/${column.id}/lineage`)];
      const [messages, { children }] = await Promise.all(reading);
      for (const message of messages) if (message.role !== "user") column.turn.show(message);
      for (const child of children) this.add(child, column.turn);
    } catch (error) {
      fill(column.turn.footer, errorNotice(error.message));
    }
  }
}
