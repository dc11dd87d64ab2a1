// What a message is made of: text, reasoning, files and tool calls.

import { diff } from "../lib/diff.js";
import { fill, h } from "../lib/dom.js";
import { shortened } from "../lib/format.js";
import { link } from "../lib/inline.js";
import { markdown } from "../lib/markdown.js";
import { badge, code, folded, labelled } from "../lib/widgets.js";

const PICTURES = ["image/png", "image/jpeg", "image/gif", "image/webp"];
const ENDINGS = { cancelled: "Stopped here.", failed: "Broke off here." };

export const promptOf = (parts) =>
  h(
    ".bubble",
    parts.map((part) => (part.type === "file" ? file(part) : h("p.plain", part.text))),
  );

export function file({ media_type: type, data, url, name }) {
  const label = name ?? type;
  if (!data) return h(".chip", link(url ?? "", label) ?? label);
  if (PICTURES.includes(type)) return h("img.picture", { src: `data:${type};base64,${data}`, alt: label });
  return h("a.chip", { href: `data:application/octet-stream;base64,${data}`, download: name ?? "file" }, label);
}

/** A model's message, which grows. It is painted once a frame at most. */
export class Reply {
  isFinal = false;
  #said = { text: "", reasoning: "" };
  #prose = markdown();
  #thoughts = null;
  #frame = 0;
  element = h(".reply", this.#prose);

  add(kind, text) {
    this.#said[kind] += text;
    this.#frame ||= requestAnimationFrame(() => this.#paint());
  }

  /** A stored message's `parts` take the place of what was streamed. */
  finish(status, parts) {
    this.isFinal = true;
    for (const kind of parts ? ["text", "reasoning"] : [])
      this.#said[kind] = parts.map((part) => (part.type === kind ? part.text : "")).join("");
    this.#paint();
    while (this.#prose.nextSibling) this.#prose.nextSibling.remove();
    this.element.append(...(parts ?? []).filter((part) => part.type === "file").map(file));
    if (ENDINGS[status]) this.element.append(h("p.hint", ENDINGS[status]));
  }

  #paint() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    if (this.#said.reasoning && !this.#thoughts) {
      this.#thoughts = folded("details.reasoning", "Reasoning", () => h("p.plain", this.#said.reasoning));
      this.element.prepend(this.#thoughts);
    }
    this.#thoughts?.refresh();
    this.#prose.show(this.#said.text);
    this.element.hidden = !(this.#said.text || this.#said.reasoning || this.isFinal);
  }
}

export class ToolCall {
  result = null;
  #status = h("span");

  constructor(name, given) {
    const gist = Object.entries(given).map(([key, value]) => `${key}: ${JSON.stringify(value)}`);
    const summary = [h("code", name), h("span.clipped.muted", shortened(gist.join(", "), 160)), this.#status];
    this.element = folded("details.tool", summary, () => [labelled("Arguments", code(given)), this.#outcome()]);
  }

  /** How the call stands while it has no result. */
  mark(status) {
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
