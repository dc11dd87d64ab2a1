// One run in a session: its prompt, its members' work and its replies.

import { fill, h } from "../lib/dom.js";
import { promptBubble, Reply, ToolCall } from "./parts.js";

export class Turn {
  #messages = new Map();
  #calls = new Map();
  #hasPrompt = false;
  #prompt = h(".prompt");
  #plan = h("ul.plan");
  #replies = h(".replies");
  members = h(".members");
  footer = h("footer");
  element = h("section.turn", this.#prompt, this.members, this.#replies, this.#plan, this.footer);

  /** Show the run's prompt until its stored message arrives. */
  showPendingPrompt(text) {
    if (text && !this.#hasPrompt) fill(this.#prompt, promptBubble([{ type: "text", text }]));
  }

  /** Show a stored message, which may also be streamed before or after. `isPrompt` if no reply precedes it. */
  show({ id, role, parts, status }, isPrompt) {
    if (role === "user" && !this.#messages.has(id)) {
      this.#messages.set(id, null);
      if (isPrompt && !this.#hasPrompt) fill(this.#prompt);
      this.#hasPrompt ||= isPrompt;
      const content = parts.filter((part) => part.type === "text" || part.type === "file");
      (isPrompt ? this.#prompt : this.#replies).append(promptBubble(content));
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
        return this.#call(event.call_id, event.name, event.arguments).setStatus("running");
      case "tool_call_finished":
        return this.#call(event.result.call_id, event.result.name, {}).finish(event.result);
      case "plan_updated":
        return fill(
          this.#plan,
          event.entries.map(({ text, status }) => h("li", { "data-status": status }, text)),
        );
    }
  }

  /** Show a status on the tool calls that have no result. */
  setCallStatuses(status) {
    for (const call of this.#calls.values()) call.setStatus(status);
  }

  /** Remove unfinished replies, since a new connection streams them again from their start. */
  dropUnfinished() {
    for (const [id, reply] of this.#messages) if (reply && !reply.isFinal) this.#drop(id);
  }

  /** Place a member under the tool call that delegated to it, or else with the other members. */
  addMember(member, callId) {
    const call = this.#calls.get(callId);
    if (call) call.element.after(h(".members", member));
    else this.members.append(member);
  }

  #reply(id) {
    if (!this.#messages.has(id)) this.#replies.append(this.#messages.set(id, new Reply()).get(id).element);
    return this.#messages.get(id);
  }

  #call(id, name, args) {
    if (!this.#calls.has(id)) this.#replies.append(this.#calls.set(id, new ToolCall(name, args)).get(id).element);
    return this.#calls.get(id);
  }

  #drop(id) {
    this.#messages.get(id)?.element.remove();
    this.#messages.delete(id);
  }
}
