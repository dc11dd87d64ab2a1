// The parts of a message: text, reasoning, files and tool calls.

import { decisionText, editedArguments } from "../interrupts/answers.js";
import { Code } from "../lib/code.js";
import { Diff } from "../lib/diff.js";
import { inlineArguments, truncate } from "../lib/format.js";
import { Markdown } from "../lib/markdown.js";
import { html } from "../lib/preact.js";
import { Badge, Disclosure, Labelled, Tag } from "../lib/widgets.js";
import { Attachment } from "./files.js";

const ENDINGS = { cancelled: "Stopped here.", failed: "Broke off here." };
const CALL_LABELS = { success: "Done", unknown: "May have taken effect" };

export const textOf = (parts, type = "text") => parts.map((part) => (part.type === type ? part.text : "")).join("");

/** A user's parts are separate blocks, unlike a model's. */
export const promptText = (parts) => parts.flatMap((part) => (part.type === "text" ? [part.text] : [])).join("\n\n");

export function Bubble({ message: { id, parts }, author }) {
  const show = (part) =>
    part.type === "file" ? html`<${Attachment} file=${part} />` : html`<p class="plain" dir="auto">${part.text}</p>`;
  return html`<div class="said" data-message=${id}>
    ${author && html`<span class="hint">${author}</span>`}
    <div class="bubble">${parts.filter(({ type }) => type === "text" || type === "file").map(show)}</div>
  </div>`;
}

export function Reply({ message: { id, parts, status } }) {
  const [text, reasoning] = [textOf(parts), textOf(parts, "reasoning")];
  const files = parts.filter(({ type }) => type === "file");
  return html`<div class="reply" data-message=${id}>
    ${reasoning && html`<${Disclosure} class="reasoning" summary="Reasoning"><p class="plain">${reasoning}</p><//>`}
    ${text && html`<${Markdown} text=${text} />`}
    ${files.length > 0 && html`<div class="chips">${files.map((file) => html`<${Attachment} file=${file} />`)}</div>`}
    ${ENDINGS[status] && html`<p class="hint">${ENDINGS[status]}</p>`}
  </div>`;
}

/** `status` applies until there is a `result`. `approvals` are the call's, open or closed. */
export function ToolCall({ call, result, status, approvals }) {
  const edit = approvals.findLast(editedArguments);
  const args = edit ? editedArguments(edit) : call.arguments;
  const shown = result?.outcome ?? (approvals.some((it) => it.status === "open") ? "waiting" : status);
  const summary = html`<code>${call.name}</code>
    <span class="clipped muted">${truncate(inlineArguments(args), 160)}</span>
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
