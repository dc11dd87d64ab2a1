// What an approver reads besides the call: the conversation that led to it, and earlier decisions about its tool.

import { get, url } from "../lib/api.js";
import { useData } from "../lib/data.js";
import { asText, escapeInvisible, inlineArguments } from "../lib/format.js";
import { html } from "../lib/preact.js";
import { Loaded } from "../lib/states.js";
import { Badge, Disclosure, Time } from "../lib/widgets.js";
import { decisionText, editedArguments } from "./answers.js";

const EARLIER_DECISIONS = 5;

export const ApprovalContext = ({ interrupt: approval, isOpen }) =>
  approval.kind === "approval" &&
  html`<${Disclosure} class="tool" summary="The conversation that led to it" startsOpen=${isOpen}>
      <${Excerpt} approval=${approval} />
    <//>
    ${approval.tool &&
    html`<${Disclosure} class="tool" summary="Other decisions about this tool"><${OtherDecisions} approval=${approval} /><//>`}`;

function Excerpt({ approval: { id, requested_by: user, call_id: callId, arguments: proposed } }) {
  const approval = useData(() => get(url`/approvals/${id}`), [id]);
  const line = (who, text) => html`<li><span class="label">${who}</span><p class="plain" dir="auto">${escapeInvisible(text)}</p></li>`;
  const lines = ({ role, node, parts }) =>
    parts.map((part) => {
      const who = role === "user" ? "User" : (node ?? "Assistant");
      // An approver's edit replaces the stored arguments, and this shows what the model asked for.
      if (part.type === "tool_call")
        return line(`${who} called ${part.name}`, inlineArguments(part.id === callId ? proposed : part.arguments));
      if (part.type === "tool_result") return line(`${part.name} gave`, asText(part.content));
      return line(who, part.type === "file" ? `File: ${part.name ?? part.media_type}` : part.text);
    });
  const show = ({ context }) =>
    context.length
      ? html`<ol class="excerpt" tabindex="0" aria-label="Conversation with ${user}" ref=${scrollToEnd}>${context.map(lines)}</ol>`
      : html`<p class="hint">There are no messages that you may read.</p>`;
  return html`<${Loaded} from=${approval}>${show}<//>`;
}

const scrollToEnd = (list) => void (list && (list.scrollTop = list.scrollHeight));

function OtherDecisions({ approval: { id, tool } }) {
  const query = { status: "closed", kind: "approval", tool, limit: EARLIER_DECISIONS + 1 };
  const read = async () => (await get("/interrupts", query)).items.filter((it) => it.id !== id).slice(0, EARLIER_DECISIONS);
  const show = (others) => (others.length ? html`<${Decisions} interrupts=${others} />` : html`<p class="hint">There are none yet.</p>`);
  return html`<${Loaded} from=${useData(read, [id])}>${show}<//>`;
}

/** Closed approvals, each with who asked, who decided and when. */
export function Decisions({ interrupts }) {
  const row = (it) =>
    html`<li key=${it.id}>
      <a class="bar" href=${url`#/inbox/${it.id}`}>
        <code>${it.tool ?? it.node}</code>
        <span class="clipped muted">${escapeInvisible(inlineArguments(editedArguments(it) ?? it.arguments))}</span>
        <${Badge} status=${it.status} />
      </a>
      <p class="meta">
        <span>${decisionText(it)}</span><span>Asked by ${it.node}${it.requested_by && ` for ${it.requested_by}`}</span>
        <${Time} at=${it.answered_at ?? it.created_at} />
      </p>
    </li>`;
  return html`<ul class="decisions">${interrupts.map(row)}</ul>`;
}
