// The parts of a message: text, reasoning, files and tool calls.

import { diff } from "../lib/diff.js";
import { fill, h } from "../lib/dom.js";
import { truncate } from "../lib/format.js";
import { link, markdown } from "../lib/markdown.js";
import { badge, code, disclosure, labelled } from "../lib/widgets.js";

const IMAGE_TYPES = ["image/png", "image/jpeg", "image/gif", "image/webp"];
const ENDINGS = { cancelled: "Stopped here.", failed: "Broke off here." };

export const promptBubble = (parts) =>
  h(
    ".bubble",
    parts.map((part) => (part.type === "file" ? file(part) : h("p.plain", part.text))),
  );

export function file({ media_type: type, data, url, name }) {
  const label = name ?? type;
  if (!data) return h(".chip", link(url ?? "", label) ?? label);
  if (IMAGE_TYPES.includes(type)) return h("img.picture", { src: `data:${type};base64,${data}`, alt: label });
  return h("a.chip", { href: `data:application/octet-stream;base64,${data}`, download: name ?? "file" }, label);
}

/** A model's message as it streams in. It renders at most once a frame. */
export class Reply {
  isFinal = false;
  #content = { text: "", reasoning: "" };
  #prose = markdown();
  #reasoningView = null;
  #frame = 0;
  element = h(".reply", this.#prose);

  add(kind, text) {
    this.#content[kind] += text;
    this.#frame ||= requestAnimationFrame(() => this.#render());
  }

  /** End the message. A stored message's `parts` replace what was streamed. */
  finish(status, parts) {
    this.isFinal = true;
    for (const kind of parts ? ["text", "reasoning"] : [])
      this.#content[kind] = parts.map((part) => (part.type === kind ? part.text : "")).join("");
    this.#render();
    while (this.#prose.nextSibling) this.#prose.nextSibling.remove();
    this.element.append(...(parts ?? []).filter((part) => part.type === "file").map(file));
    if (ENDINGS[status]) this.element.append(h("p.hint", ENDINGS[status]));
  }

  #render() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    if (this.#content.reasoning && !this.#reasoningView) {
      this.#reasoningView = disclosure("details.reasoning", "Reasoning", () => h("p.plain", this.#content.reasoning));
      this.element.prepend(this.#reasoningView);
    }
    this.#reasoningView?.refresh();
    this.#prose.show(this.#content.text);
    this.element.hidden = !(this.#content.text || this.#content.reasoning || this.isFinal);
  }
}

export class ToolCall {
  result = null;
  #status = h("span");

  constructor(name, args) {
    const preview = Object.entries(args).map(([key, value]) => `${key}: ${JSON.stringify(value)}`);
    const summary = [h("code", name), h("span.clipped.muted", truncate(preview.join(", "), 160)), this.#status];
    this.element = disclosure("details.tool", summary, () => [labelled("Arguments", code(args)), this.#outcome()]);
  }

  /** Show a status, unless the call already has a result. */
  setStatus(status) {
    if (!this.result) fill(this.#status, badge(status));
  }

  finish(result) {
    this.result = result;
    fill(this.#status, badge(result.outcome, result.outcome === "success" ? "Done" : undefined));
    this.element.refresh();
  }

  #outcome() {
    const { content, files, changes } = this.result ?? {};
    return this.result && labelled("Result", code(content), files.map(file), changes.map(diff));
  }
}
