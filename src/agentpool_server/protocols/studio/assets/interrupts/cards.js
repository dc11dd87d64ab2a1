// Cards for answering approvals, breakpoints and questions.

import { post, url } from "../lib/api.js";
import { diff } from "../lib/diff.js";
import { fill, h } from "../lib/dom.js";
import { editor } from "../lib/editor.js";
import { asText, escapeInvisible } from "../lib/format.js";
import { form, toast } from "../lib/states.js";
import { button, code, relativeTime } from "../lib/widgets.js";

const KINDS = { approval, breakpoint, question };

/** An element with `show(interrupts)`. An open card keeps what was typed into it. `about` adds a line to each. */
export function interruptCards(me, about = () => null) {
  const element = h(".stack.asks");
  const cards = new Map();
  // When a card is answered the next moves up, so the second click of a double click would answer that too.
  const ignoreDoubleClick = (event) =>
    event.detail > 1 && event.target.closest("button") && (event.preventDefault(), event.stopPropagation());
  element.addEventListener("click", ignoreDoubleClick, { capture: true });
  element.show = (interrupts) => {
    const open = new Set(interrupts.map(({ id }) => id));
    for (const [id, card] of cards) if (!open.has(id)) (card.remove(), cards.delete(id));
    for (const interrupt of interrupts.filter(({ id }) => !cards.has(id)))
      cards.set(interrupt.id, element.appendChild(card(interrupt, me, about(interrupt))));
  };
  return element;
}

function card(interrupt, me, about) {
  const answer = async (body) => {
    await post(url`/interrupts/${interrupt.id}/answer`, { ...body, wait: false });
    toast(interrupt.kind === "approval" ? (body.approved ? "Approved" : "Rejected") : "Answered");
    element.closest("main")?.focus({ preventScroll: true });
    element.remove();
  };
  const { title, details, controls } = KINDS[interrupt.kind](interrupt, answer);
  const refusal = whyNotAllowed(interrupt, me);
  const element = h(
    "article.card.ask",
    { "aria-label": `Open ${interrupt.kind}` },
    h("header", h("h2", title), h("span.muted", relativeTime(interrupt.created_at))),
    about,
    details,
    refusal ? h("p.muted", refusal) : controls,
  );
  return element;
}

function whyNotAllowed({ kind, approver_role: role }, me) {
  if (kind !== "question" && !me.can_approve) return "Your credential may not answer this.";
  return role && !me.roles.includes(role) && `Only someone with the role ${role} may answer this.`;
}

function approval({ node, tool, message, arguments: args, preview }, answer) {
  const readOnlyView = () => (preview.length ? preview.map(diff) : code(escapeInvisible(asText(args))));
  const details = h(".stack", readOnlyView());
  const note = h("input", { placeholder: "Note or reason (optional)", "aria-label": "Note or reason" });
  const forSession = h("input", { type: "checkbox" });
  let argumentEditor = null;

  const edit = button("Edit", () => {
    argumentEditor = argumentEditor ? null : editor(args, "Arguments");
    fill(details, argumentEditor ?? readOnlyView());
    fill(edit, argumentEditor ? "Undo edits" : "Edit");
    argumentEditor?.focus();
  });
  const approve = () =>
    answer({
      approved: true,
      arguments: argumentEditor?.isChanged() ? argumentEditor.read() : null,
      note: note.value || null,
      for_session: forSession.checked,
    });
  // Enter in the note must not approve: it may well be the reason for a rejection.
  note.addEventListener("keydown", (event) => event.key === "Enter" && event.preventDefault());
  const actions = h(
    ".actions",
    h("button.button.primary", { type: "submit" }, "Approve"),
    button("Reject", () => answer({ approved: false, note: note.value || null }), "danger"),
    edit,
    h("label.check", forSession, "Allow for this session"),
  );
  return {
    title: tool ? [node, " wants to run ", h("code", tool)] : escapeInvisible(message),
    details,
    controls: form("form.stack", approve, note, actions),
  };
}

function breakpoint({ node, run_id, arguments: { step } }, answer) {
  const controls = h(
    ".actions",
    button("Continue", () => answer({ approved: true }), "primary"),
    h("a.button", { href: url`#/runs/${run_id}/debug` }, "Open the debugger"),
  );
  return { title: [node, " is paused before ", h("code", step)], controls };
}

function question({ id, node, arguments: { question, options, multiple } }, answer) {
  const boxes = options.map(({ label }) =>
    h("input", { type: multiple ? "checkbox" : "radio", name: id, value: label }),
  );
  const choices = options.map(({ label, description }, index) =>
    h("label.check", boxes[index], h("span", label, description && h("span.hint", description))),
  );
  const freeText = h("input", { placeholder: options.length ? "Or your own words" : "", "aria-label": "Your answer" });
  const reply = () => {
    const values = [...boxes.filter((box) => box.checked).map((box) => box.value), freeText.value.trim()].filter(
      Boolean,
    );
    if (!values.length) throw new Error("Give an answer, or dismiss the question.");
    return answer({ value: multiple ? values : values.at(-1) });
  };
  const actions = h(
    ".actions",
    h("button.button.primary", { type: "submit" }, "Answer"),
    button("Dismiss", () => answer({ approved: false })),
  );
  return {
    title: `${node} asks`,
    details: h("p.plain", question),
    controls: form("form.stack", reply, choices, freeText, actions),
  };
}
