// The parts of a message: text, reasoning, files and tool calls.

import { decisionText, editedArguments } from "../interrupts/answers.js";
import { Code } from "../lib/code.js";
import { Diff } from "../lib/diff.js";
import { truncate } from "../lib/format.js";
import { Link, Markdown } from "../lib/markdown.js";
import { html } from "../lib/preact.js";
import { Badge, Disclosure, Labelled, Tag } from "../lib/widgets.js";

const IMAGE_TYPES = ["image/png", "image/jpeg", "image/gif", "image/webp"];
const ENDINGS = { cancelled: "Stopped here.", failed: "Broke off here." };
const CALL_LABELS = { success: "Done", unknown: "May have taken effect" };

export const textOf = (parts, type = "text") => parts.map((part) => (part.type === type ? part.text : "")).join("");

export function Bubble({ message: { id, parts }, author }) {
  const show = (part) =>
    part.type === "file" ? html`<${Attachment} file=${part} />` : html`<p class="plain" dir="auto">${part.text}</p>`;
  return html`<div class="said" data-message=${id}>
    ${author && html`<span class="hint">${author}</span>`}
    <div class="bubble">${parts.filter(({ type }) => type === "text" || type === "file").map(show)}</div>
  </div>`;
}

export function Attachment({ file: { media_type: type, data, url, name } }) {
  const label = name ?? type;
  if (!data) return html`<div class="chip"><${Link} href=${url ?? ""}>${label}<//></div>`;
  if (IMAGE_TYPES.includes(type)) return html`<img class="picture" src="data:${type};base64,${data}" alt=${label} />`;
  return html`<a class="chip" href="data:application/octet-stream;base64,${data}" download=${name ?? "file"}>${label}</a>`;
}

export function Reply({ message: { id, parts, status } }) {
  const [text, reasoning] = [textOf(parts), textOf(parts, "reasoning")];
  return html`<div class="reply" data-message=${id}>
    ${reasoning && html`<${Disclosure} class="reasoning" summary="Reasoning"><p class="plain">${reasoning}</p><//>`}
    ${text && html`<${Markdown} text=${text} />`}
    ${parts.filter(({ type }) => type === "file").map((file) => html`<${Attachment} file=${file} />`)}
    ${ENDINGS[status] && html`<p class="hint">${ENDINGS[status]}</p>`}
  </div>`;
}

/** `status` applies until there is a `result`. `approvals` are the call's, open or closed. */
export function ToolCall({ call, result, status, approvals }) {
  const edit = approvals.findLast(editedArguments);
  const args = edit ? editedArguments(edit) : call.arguments;
  const preview = Object.entries(args).map(([key, value]) => `${key}: ${JSON.stringify(value)}`);
  const shown = result?.outcome ?? (approvals.some((it) => it.status === "open") ? "waiting" : status);
  const summary = html`<code>${call.name}</code>
    <span class="clipped muted">${truncate(preview.join(", "), 160)}</span>
    ${edit && html`<${Tag}>Edited<//>`}
    <${Badge} status=${shown === "unknown" ? "waiting" : shown} label=${CALL_LABELS[shown]} />`;
  const decided = approvals.filter((it) => it.status !== "open");
  return html`<div class="call">
    <${Disclosure} class="tool" summary=${summary}>
      <${Labelled} label="Arguments"><${Code} value=${args} /><//>
      ${edit && html`<${Labelled} label="The model asked for"><${Code} value=${edit.arguments} /><//>`}
      ${shown === "unknown" && html`<p class="hint">The run ended before this call gave its result.</p>`}
      ${result &&
      html`<${Labelled} label="Result">
        <${Code} value=${result.content} />
        ${result.files.map((file) => html`<${Attachment} file=${file} />`)}
        ${result.changes.map((change) => html`<${Diff} change=${change} />`)}
      <//>`}
    <//>
    ${decided.map((approval) => html`<p class="hint">${decisionText(approval)}</p>`)}
  </div>`;
}
