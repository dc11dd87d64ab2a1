// One run in a session: what was asked, the members that worked on it, and what was answered.

import { fill, h } from "../lib/dom.js";
import { promptOf, Reply, ToolCall } from "./parts.js";

export class Turn {
  #known = new Map();
  #calls = new Map();
  #isAsked = false;
  #prompt = h(".prompt");
  #plan = h("ul.plan");
  #replies = h(".replies");
  members = h(".members");
  footer = h("footer");
  element = h("section.turn", this.#prompt, this.members, this.#replies, this.#plan, this.footer);

  /** What is shown until the stored message is there. */
  expect(text) {
    if (text && !this.#isAsked) fill(this.#prompt, promptOf([{ type: "text", text }]));
  }

  /** A stored message. It may have been streamed already, or be streamed again. `opens` if no reply came before it. */
  show({ id, role, parts, status }, opens) {
    if (role === "user" && !this.#known.has(id)) {
      this.#known.set(id, null);
      if (opens && !this.#isAsked) fill(this.#prompt);
      this.#isAsked ||= opens;
      const said = parts.filter((part) => part.type === "text" || part.type === "file");
      (opens ? this.#prompt : this.#replies).append(promptOf(said));
    }
    if (role === "assistant") this.#reply(id).finish(status, parts);
    for (const part of parts) {
      if (part.type === "tool_call") this.#call(part.id, part.name, part.arguments);
      if (part.type === "tool_result") this.#call(part.call_id, part.name, {}).finish(part);
    }
  }

  handle(event) {
    switch (event.type) {
      case "text_delta":
      case "reasoning_delta": {
        const reply = this.#reply(event.message_id);
        return reply.isFinal || reply.add(event.type.replace("_delta", ""), event.text);
      }
      case "message_finished": {
        const reply = this.#reply(event.message_id);
        return reply.isFinal || reply.finish(event.status);
      }
      case "message_retracted":
        return this.#drop(event.message_id);
      case "tool_call_started":
        return this.#call(event.call_id, event.name, event.arguments).mark("running");
      case "tool_call_finished":
        return this.#call(event.result.call_id, event.result.name, {}).finish(event.result);
      case "plan_updated":
        return fill(
          this.#plan,
          event.entries.map(({ text, status }) => h("li", { "data-status": status }, text)),
        );
    }
  }

  /** Say how the calls that have no result stand. */
  markCalls(status) {
    for (const call of this.#calls.values()) call.mark(status);
  }

  /** A new connection streams these from their start again. */
  dropUnfinished() {
    for (const [id, reply] of this.#known) if (reply && !reply.isFinal) this.#drop(id);
  }

  /** Where a member goes: under the tool call that delegated to it, or else with the others. */
  place(member, callId) {
    const call = this.#calls.get(callId);
    if (call) call.element.after(h(".members", member));
    else this.members.append(member);
  }

  #reply(id) {
    if (!this.#known.has(id)) this.#replies.append(this.#known.set(id, new Reply()).get(id).element);
    return this.#known.get(id);
  }

  #call(id, name, given) {
    if (!this.#calls.has(id)) this.#replies.append(this.#calls.set(id, new ToolCall(name, given)).get(id).element);
    return this.#calls.get(id);
  }

  #drop(id) {
    this.#known.get(id)?.element.remove();
    this.#known.delete(id);
  }
}
