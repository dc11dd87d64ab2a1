// Builds a session's messages from its events, in the shape in which they are stored.

export class StreamedMessages {
  #byId = new Map();
  /** By run id, the node that a handoff has made the speaker. */
  #speakers = new Map();

  /** The `stored` messages, followed by the streamed ones that are not among them. */
  after(stored) {
    const ids = new Set(stored.map(({ id }) => id));
    return [...stored, ...[...this.#byId.values()].filter(({ id }) => !ids.has(id))];
  }

  handle(event) {
    const message = (role = "assistant") => {
      const { message_id: id, run_id } = event;
      if (!this.#byId.has(id)) this.#byId.set(id, { id, role, run_id, node: this.#speakers.get(run_id), parts: [], status: null });
      return this.#byId.get(id);
    };
    switch (event.type) {
      case "text_delta":
      case "reasoning_delta": {
        const [{ parts }, type] = [message(), event.type.replace("_delta", "")];
        if (parts.at(-1)?.type === type) parts.at(-1).text += event.text;
        else parts.push({ type, text: event.text });
        break;
      }
      case "speaker_changed":
        this.#speakers.set(event.run_id, event.node);
        break;
      case "message_finished":
        message().status = event.status;
        break;
      case "message_retracted":
        this.#byId.delete(event.message_id);
        break;
      case "tool_call_started":
        message().parts.push({ type: "tool_call", id: event.call_id, name: event.name, arguments: event.arguments });
        break;
      case "tool_call_finished":
        message("tool").parts.push(event.result);
    }
  }

  /** Forget the messages of a run, whose stored ones are complete. */
  dropRun(runId) {
    for (const [id, message] of this.#byId) if (message.run_id === runId) this.#byId.delete(id);
  }

  clear() {
    this.#byId.clear();
    this.#speakers.clear();
  }
}
