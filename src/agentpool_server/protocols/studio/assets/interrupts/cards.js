// What a run waits for, as cards that answer it.

import { at, post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { toast } from "../lib/states.js";
import { when } from "../lib/widgets.js";
import { approval } from "./approval.js";
import { breakpoint } from "./breakpoint.js";
import { question } from "./question.js";

const KINDS = { approval, breakpoint, question };

/** An element with `show(interrupts)`. A card that stays keeps what was typed into it. `about` adds a line to each. */
export function interruptCards(me, about = () => null) {
  const element = h(".stack.asks");
  const cards = new Map();
  // An answered card goes and the next moves up, where the rest of a double click would answer that one too.
  const once = (event) =>
    event.detail > 1 && event.target.closest("button") && (event.preventDefault(), event.stopPropagation());
  element.addEventListener("click", once, { capture: true });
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
    await post(at`/interrupts/${interrupt.id}/answer`, { ...body, wait: false });
    toast(interrupt.kind === "approval" ? (body.approved ? "Approved" : "Rejected") : "Answered");
    element.closest("main")?.focus({ preventScroll: true });
    element.remove();
  };
  const { title, details, controls } = KINDS[interrupt.kind](interrupt, answer);
  const barred = barrier(interrupt, me);
  const element = h(
    "article.card.ask",
    { "aria-label": `Open ${interrupt.kind}` },
    h("header", h("h2", title), h("span.muted", when(interrupt.created_at))),
    about,
    details,
    barred ? h("p.muted", barred) : controls,
  );
  return element;
}

function barrier({ kind, approver_role: role }, me) {
  if (kind !== "question" && !me.can_approve) return "Your credential may not answer this.";
  return role && !me.roles.includes(role) && `Only someone with the role ${role} may answer this.`;
}
