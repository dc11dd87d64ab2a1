// Cards for answering approvals, breakpoints, questions and sign-ins.

import { url } from "../lib/api.js";
import { Code } from "../lib/code.js";
import { Diff } from "../lib/diff.js";
import { escapeInvisible } from "../lib/format.js";
import { Check, CodeField, editableText, editedValue, Form, ignoreEnter, Input, Submit } from "../lib/forms.js";
import { isSame } from "../lib/json.js";
import { html, useApp, useLayoutEffect, useRef, useState } from "../lib/preact.js";
import { Badge, Button, Labelled, Time } from "../lib/widgets.js";
import { decisionText, editedArguments, sendAnswer, whyNotAllowed } from "./answers.js";
import { ArgumentFields, argumentFields, withEdits } from "./arguments.js";
import { SignInControls } from "./sign-in.js";

const KINDS = {
  approval: {
    title: ({ node, tool, message, status }) =>
      tool ? html`${node} ${status === "open" ? "wants" : "asked"} to run <code>${tool}</code>` : escapeInvisible(message),
    Details: ApprovalDetails,
    Controls: ApprovalControls,
  },
  breakpoint: {
    title: ({ node, arguments: { step } }) => html`${node} is paused before <code>${step}</code>`,
    Details: () => null,
    Controls: BreakpointControls,
  },
  question: {
    title: ({ node }) => `${node} asks`,
    Details: ({ interrupt }) => html`<p class="plain" dir="auto">${interrupt.arguments.question}</p>`,
    Controls: QuestionControls,
  },
  sign_in: {
    title: ({ node, arguments: { server } }) => `${node} needs a sign-in to ${server}`,
    Details: ({ interrupt: { requested_by: user } }) => html`<p>Its tools then work in the account of ${user}.</p>`,
    Controls: SignInControls,
  },
};

/** For a kind that has no card of its own. */
const OTHER = {
  title: ({ node }) => `${node} is waiting`,
  Details: ({ interrupt }) => html`<p class="plain">${interrupt.message}</p>`,
  Controls: () => null,
};

/** `About` is a component for a line under each card's title, and `More` one for what follows its details. */
export function InterruptCards({ interrupts, ...extras }) {
  // When a card is answered the next moves up, so the second click of a double click would answer that too.
  const ignoreDoubleClick = (event) =>
    event.detail > 1 && event.target.closest("button") && (event.preventDefault(), event.stopPropagation());
  return html`<div class="stack asks" onClickCapture=${ignoreDoubleClick}>
    ${interrupts.map((it) => html`<${InterruptCard} key=${it.id} interrupt=${it} ...${extras} />`)}
  </div>`;
}

function InterruptCard({ interrupt, About, More }) {
  const { me } = useApp();
  const card = useRef(null);
  const { title, Details, Controls } = KINDS[interrupt.kind] ?? OTHER;
  const isOpen = interrupt.status === "open";
  const refusal = whyNotAllowed(interrupt, me);

  async function answer(body) {
    const page = card.current.closest("main");
    await sendAnswer(interrupt, body);
    page.focus({ preventScroll: true });
  }

  return html`<article ref=${card} class="card ask" aria-label="${isOpen ? "Open" : "Closed"} ${interrupt.kind.replace("_", "-")}">
    <header><h2>${title(interrupt)}</h2><span class="muted"><${Time} at=${interrupt.created_at} /></span></header>
    ${About && html`<${About} interrupt=${interrupt} />`}
    <${Details} interrupt=${interrupt} />
    ${!isOpen && html`<${Decision} interrupt=${interrupt} />`}
    ${More && html`<${More} interrupt=${interrupt} />`}
    ${isOpen && (refusal ? html`<p class="muted">${refusal}</p>` : html`<${Controls} interrupt=${interrupt} answer=${answer} />`)}
  </article>`;
}

function Decision({ interrupt }) {
  const edited = editedArguments(interrupt);
  return html`${edited && html`<${Labelled} label="Edited to"><${Arguments} value=${edited} /><//>`}
    <p class="meta"><${Badge} status=${interrupt.status} /><span>${decisionText(interrupt)}</span></p>`;
}

const Arguments = ({ value }) => html`<${Code} value=${editableText(value)} language="json" />`;

function ApprovalDetails({ interrupt: { preview, arguments: value, reason, rule } }) {
  return html`${(reason || rule) &&
    html`<div class="why">
      ${reason && html`<p>${reason}</p>`}${rule && html`<p class="hint">Asked by the rule <code>${rule}</code></p>`}
    </div>`}
    ${preview.length ? preview.map((change) => html`<${Diff} change=${change} />`) : html`<${Arguments} value=${value} />`}`;
}

function ApprovalControls({ interrupt, answer }) {
  const { arguments: original, parameters } = interrupt;
  // While it is edited: `{values, edits}` in the form, or `{json}`.
  const [editing, setEditing] = useState(null);
  const [note, setNote] = useState("");
  const [isForSession, setForSession] = useState(false);
  const editor = useRef(null);
  const fields = editing?.values && argumentFields(parameters, editing.values);
  const hasForm = Object.keys(parameters?.properties ?? {}).length > 0;
  const edit = (values, inForm) => setEditing(inForm ? { values, edits: new Map() } : { json: editableText(values) });
  useLayoutEffect(() => void editor.current?.querySelector("input, select, textarea")?.focus(), [!editing, !fields]);

  function current() {
    if (fields) return withEdits(fields, editing.values, editing.edits);
    const value = editing ? editedValue(editing.json, original, "Arguments") : original;
    if (value?.constructor !== Object) throw new Error("Arguments: these must be a JSON object.");
    return value;
  }

  function approve() {
    const body = { approved: true, note: note || null, for_session: isForSession };
    const value = editing ? current() : original;
    return answer(isSame(value, original) ? body : { ...body, arguments: value });
  }

  const actions = html`<${Submit}>Approve<//>
    <${Button} kind="danger" onClick=${() => answer({ approved: false, note: note || null })}>Reject<//>
    <${Button} onClick=${() => (editing ? setEditing(null) : edit(original, hasForm))}>${editing ? "Undo edits" : "Edit"}<//>
    ${interrupt.grant && html`<${Check} value=${isForSession} onChange=${setForSession}>Allow for this session<//>`}`;
  // Enter in the note must not approve: it may well be the reason for a rejection.
  return html`<${Form} onSubmit=${approve} actions=${actions}>
    ${editing &&
    html`<div ref=${editor} class="stack arguments">
      ${fields
        ? html`<${ArgumentFields} fields=${fields} edits=${editing.edits} onChange=${(edits) => setEditing({ ...editing, edits })} />`
        : html`<${CodeField} label="Arguments" value=${editing.json} onChange=${(json) => setEditing({ json })} />`}
      ${hasForm && html`<${Button} kind="small" onClick=${() => edit(current(), !fields)}>${fields ? "Use JSON" : "Use the form"}<//>`}
    </div>`}
    <${Input} placeholder="Note or reason (optional)" aria-label="Note or reason" onKeyDown=${ignoreEnter}
      value=${note} onChange=${setNote} />
  <//>`;
}

function BreakpointControls({ interrupt, answer }) {
  return html`<div class="actions">
    <${Button} kind="primary" onClick=${() => answer({ approved: true })}>Continue<//>
    <a class="button" href=${url`#/runs/${interrupt.run_id}/debug`}>Open the debugger</a>
  </div>`;
}

function QuestionControls({ interrupt: { id, arguments: { options, multiple } }, answer }) {
  const [chosen, setChosen] = useState([]);
  const [words, setWords] = useState("");

  function reply() {
    const values = [...options.map(({ label }) => label).filter((label) => chosen.includes(label)), words.trim()];
    const given = values.filter(Boolean);
    if (!given.length) throw new Error("Give an answer, or dismiss the question.");
    return answer({ value: multiple ? given : given.at(-1) });
  }

  function option({ label, description }) {
    const others = multiple ? chosen.filter((other) => other !== label) : [];
    return html`<${Check} type=${multiple ? "checkbox" : "radio"} name=${id} value=${chosen.includes(label)}
      onChange=${(isOn) => setChosen(isOn ? [...others, label] : others)}>
      ${label}${description && html`<span class="hint">${description}</span>`}
    <//>`;
  }

  const actions = html`<${Submit}>Answer<//><${Button} onClick=${() => answer({ approved: false })}>Dismiss<//>`;
  return html`<${Form} onSubmit=${reply} actions=${actions}>
    ${options.map(option)}
    <${Input} placeholder=${options.length ? "Or your own words" : ""} aria-label="Your answer" value=${words}
      onChange=${setWords} />
  <//>`;
}
