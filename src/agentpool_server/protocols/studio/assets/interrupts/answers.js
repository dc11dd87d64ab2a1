// Answering an interrupt, and saying how one was answered.

import { post, url } from "../lib/api.js";
import { isSame } from "../lib/json.js";
import { toast } from "../lib/states.js";

const APPROVAL = /^approve( always)?[.!]?$/i;
const REJECTION = /^reject(?:[\s,.:;!]+(.*))?$/is;
const SIGN_IN_CODE = /^[A-Z0-9]{5}-[A-Z0-9]{5}$/i;

export async function sendAnswer(interrupt, body) {
  await post(url`/interrupts/${interrupt.id}/answer`, { ...body, wait: false });
  toast(interrupt.kind === "approval" ? (body.approved ? "Approved" : "Rejected") : "Answered");
}

export function whyNotAllowed({ kind, approver_role: role, requested_by: user }, me) {
  if (kind === "sign_in") return user !== me.user && `Only ${user} can sign in here.`;
  if (kind !== "question" && !me.can_approve) return "Your credential may not answer this.";
  return role && !me.roles.includes(role) && `Only someone with the role ${role} may answer this.`;
}

/** The answer that a typed message gives to an interrupt, or null if it is an ordinary message. */
export function typedAnswer(interrupt, text) {
  const [approval, rejection] = [text.match(APPROVAL), text.match(REJECTION)];
  if (interrupt.kind === "approval" && approval) return { approved: true, for_session: Boolean(approval[1]) };
  if (interrupt.kind === "approval" && rejection) return { approved: false, note: rejection[1] || null };
  if (interrupt.kind === "sign_in" && SIGN_IN_CODE.test(text)) return { value: text };
  if (interrupt.kind !== "question" || !text) return null;
  const { options, multiple } = interrupt.arguments;
  const value = options.find(({ label }) => label.toLowerCase() === text.toLowerCase())?.label ?? text;
  return { value: multiple ? [value] : value };
}

/** The arguments that an approver gave in place of the model's, if any. */
export function editedArguments({ status, answer, arguments: original }) {
  return status === "approved" && answer.arguments && !isSame(answer.arguments, original) ? answer.arguments : null;
}

/** Such as "Edited and approved by fay: wrong order". */
export function decisionText(interrupt) {
  const { kind, status, answer, answered_by: user } = interrupt;
  const verbs = {
    approved: kind !== "approval" ? "Answered" : editedArguments(interrupt) ? "Edited and approved" : "Approved",
    rejected: kind === "question" ? "Dismissed" : kind === "sign_in" ? "Declined" : "Rejected",
  };
  const scope = status === "approved" && answer.for_session && interrupt.grant ? " for the session" : "";
  return `${verbs[status] ?? (status === "expired" ? "No one answered in time" : "Closed")}${user ? ` by ${user}` : ""}${scope}${answer?.note ? `: ${answer.note}` : ""}`;
}
