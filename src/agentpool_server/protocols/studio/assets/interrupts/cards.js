// Cards for answering approvals, breakpoints and questions.

import { url } from "../lib/api.js";
import { Code } from "../lib/code.js";
import { Diff } from "../lib/diff.js";
import { escapeInvisible } from "../lib/format.js";
import { Check, CodeField, editableText, editedValue, Form, ignoreEnter, Input, Submit } from "../lib/forms.js";
import { html, useApp, useLayoutEffect, useRef, useState } from "../lib/preact.js";
import { Badge, Button, Labelled, Time } from "../lib/widgets.js";
import { decisionText, editedArguments, sendAnswer, whyNotAllowed } from "./answers.js";

const KINDS = {
  approval: {
    title: ({ node, tool, message }) =>
      tool ? html`${node} wants to run <code>${tool}</code>` : escapeInvisible(message),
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
};

/** For a kind that has no card of its own. */
const OTHER = {
  title: ({ node }) => `${node} is waiting`,
  Details: ({ interrupt }) => html`<p class="plain">${interrupt.message}</p>`,
  Controls: () => null,
};

/** `About` is a component for a line under each card's title. */
export function InterruptCards({ interrupts, About }) {
  // When a card is answered the next moves up, so the second click of a double click would answer that too.
  const ignoreDoubleClick = (event) =>
    event.detail > 1 && event.target.closest("button") && (event.preventDefault(), event.stopPropagation());
  return html`<div class="stack asks" onClickCapture=${ignoreDoubleClick}>
    ${interrupts.map((it) => html`<${InterruptCard} key=${it.id} interrupt=${it} About=${About} />`)}
  </div>`;
}

function InterruptCard({ interrupt, About }) {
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

  return html`<article ref=${card} class="card ask" aria-label="${isOpen ? "Open" : "Closed"} ${interrupt.kind}">
    <header><h2>${title(interrupt)}</h2><span class="muted"><${Time} at=${interrupt.created_at} /></span></header>
    ${About && html`<${About} interrupt=${interrupt} />`}
    <${Details} interrupt=${interrupt} />
    ${!isOpen
      ? html`<${Decision} interrupt=${interrupt} />`
      : refusal
        ? html`<p class="muted">${refusal}</p>`
        : html`<${Controls} interrupt=${interrupt} answer=${answer} />`}
  </article>`;
}

function Decision({ interrupt }) {
  const edited = editedArguments(interrupt);
  return html`${edited && html`<${Labelled} label="Edited to"><${Arguments} value=${edited} /><//>`}
    <p class="meta"><${Badge} status=${interrupt.status} /><span>${decisionText(interrupt)}</span></p>`;
}

const Arguments = ({ value }) => html`<${Code} value=${editableText(value)} language="json" />`;

function ApprovalDetails({ interrupt: { preview, arguments: value } }) {
  return preview.length ? preview.map((change) => html`<${Diff} change=${change} />`) : html`<${Arguments} value=${value} />`;
}

function ApprovalControls({ interrupt, answer }) {
  const original = editableText(interrupt.arguments);
  const [edited, setEdited] = useState(null);
  const [note, setNote] = useState("");
  const [isForSession, setForSession] = useState(false);
  const editor = useRef(null);
  const isEditing = edited !== null;
  useLayoutEffect(() => void editor.current?.focus(), [isEditing]);

  function approve() {
    const body = { approved: true, note: note || null, for_session: isForSession };
    if (!isEditing || edited === original) return answer(body);
    const value = editedValue(edited, interrupt.arguments, "Arguments");
    if (value?.constructor !== Object) throw new Error("Arguments: these must be a JSON object.");
    return answer({ ...body, arguments: value });
  }

  const actions = html`<${Submit}>Approve<//>
    <${Button} kind="danger" onClick=${() => answer({ approved: false, note: note || null })}>Reject<//>
    <${Button} onClick=${() => setEdited(isEditing ? null : original)}>${isEditing ? "Undo edits" : "Edit"}<//>
    ${interrupt.grant && html`<${Check} value=${isForSession} onChange=${setForSession}>Allow for this session<//>`}`;
  // Enter in the note must not approve: it may well be the reason for a rejection.
  return html`<${Form} onSubmit=${approve} actions=${actions}>
    ${isEditing && html`<${CodeField} label="Arguments" ref=${editor} value=${edited} onChange=${setEdited} />`}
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
