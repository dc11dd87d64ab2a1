// One run in a session: its prompt, its members' work, its replies and how it ended.

import { url } from "../lib/api.js";
import { client, dollars, duration, secondsBetween, tokens } from "../lib/format.js";
import { html, useEffect, useRef } from "../lib/preact.js";
import { Problem } from "../lib/states.js";
import { Badge, Button, CopyButton, Disclosure } from "../lib/widgets.js";
import { hasEnded } from "./history.js";
import { Bubble, Reply, textOf, ToolCall } from "./parts.js";
import { Correction, Ratings } from "./ratings.js";

/**
 * `scope` holds the `conversation`, with its `members` by run and its `approvals` by call. `onRetry` sends a prompt
 * again, and is given only for the last turn.
 */
export function Turn({ turn: { key, run, messages }, scope, author, onRetry }) {
  const { conversation } = scope;
  const firstReply = messages.findIndex(({ role }) => role !== "user");
  const stored = firstReply < 0 ? messages : messages.slice(0, firstReply);
  const prompts = stored.length || !run?.prompt ? stored : [{ id: key, parts: [{ type: "text", text: run.prompt }] }];
  const answer = messages.findLast(({ role }) => role === "assistant");
  const retry = onRetry && prompts.length > 0 && (() => onRetry(run, prompts.flatMap(({ parts }) => parts)));
  const isReplaced = messages.some(({ replaced }) => replaced);
  return html`<section class=${isReplaced ? "turn replaced" : "turn"}>
    ${isReplaced && html`<p class="hint">An edit replaced this turn. The model no longer sees it.</p>`}
    ${prompts.map((message) => html`<${Bubble} message=${message} author=${author} />`)}
    <${Work} sessionId=${conversation.sessionId} runId=${key} messages=${messages.slice(stored.length)}
      plan=${conversation.plans.get(key)} status=${run?.status} scope=${scope} />
    ${run && html`<${Outcome} run=${run} answer=${textOf(answer?.parts ?? [])} conversation=${conversation} onRetry=${retry} />`}
  </section>`;
}

/** What one session did in a run: the session that is open, or a member's. */
function Work({ sessionId, runId, messages, plan, status, scope }) {
  const parts = messages.flatMap((message) => message.parts);
  const results = new Map(parts.filter(({ type }) => type === "tool_result").map((it) => [it.call_id, it]));
  const callIds = new Set(parts.filter(({ type }) => type === "tool_call").map(({ id }) => id));
  const members = (scope.members.get(runId) ?? []).filter(({ parentId }) => parentId === sessionId);
  const team = members.filter(({ callId }) => !callIds.has(callId));
  const callStatus = !status || hasEnded({ status }) ? "unknown" : status;

  const showCall = (call) =>
    html`<${ToolCall} call=${call} result=${results.get(call.id)} status=${callStatus}
        approvals=${scope.approvals.get(call.id) ?? []} />
      <${Members} members=${members.filter(({ callId }) => callId === call.id)} scope=${scope} />`;

  function show(message) {
    if (message.role === "user") return html`<${Bubble} key=${message.id} message=${message} />`;
    if (message.role !== "assistant") return null;
    const reply = html`<${Reply} message=${message} />`;
    // A parallel team's answer is its members' answers under their names, which the columns already show.
    const repeatsTeam = team.length > 1 && team.some(({ agent }) => textOf(message.parts).startsWith(`## ${agent}\n\n`));
    return html`<div key=${message.id} class="replies">
      ${repeatsTeam ? html`<${Disclosure} class="combined" summary="As one answer">${reply}<//>` : reply}
      ${message.parts.filter(({ type }) => type === "tool_call").map(showCall)}
    </div>`;
  }

  return html`<${Members} members=${team} scope=${scope} />
    ${messages.map(show)}
    ${plan && html`<ul class="plan">${plan.map((it) => html`<li data-status=${it.status}>${it.text}</li>`)}</ul>`}`;
}

const Members = ({ members, scope }) =>
  members.length > 0 &&
  html`<div class="members">${members.map((it) => html`<${Member} key=${it.id} member=${it} scope=${scope} />`)}</div>`;

function Member({ member, scope }) {
  const { conversation } = scope;
  const element = useRef(null);
  const run = conversation.runs.get(member.runId);
  const isOver = !run || hasEnded(run);
  // Once its run has ended it is read again, since a new connection streams only unfinished runs.
  useEffect(() => {
    const observer = new IntersectionObserver((entries) => {
      if (!entries.some((entry) => entry.isIntersecting)) return;
      observer.disconnect();
      conversation.readMember(member);
    });
    observer.observe(element.current);
    return () => observer.disconnect();
  }, [isOver]);

  const status = isOver && ["running", "waiting"].includes(member.status) ? "cancelled" : member.status;
  const messages = member.streamed.after(member.stored).filter(({ role }) => role !== "user");
  return html`<section ref=${element} class="member" aria-label=${member.agent}>
    <header><strong>${member.agent}</strong>${status && status !== "completed" && html`<${Status} of=${status} />`}</header>
    <div class="turn">
      <${Work} sessionId=${member.id} runId=${member.runId} messages=${messages} status=${status ?? run?.status}
        plan=${conversation.plans.get(member.id)} scope=${scope} />
      ${member.error && html`<${Problem} message=${member.error.message} />`}
    </div>
  </section>`;
}

const Status = ({ of }) => html`<${Badge} status=${of} label=${of === "cancelled" ? "Stopped" : undefined} />`;

function Outcome({ run, answer, conversation, onRetry }) {
  const { status, usage, origin, ended_at: ended } = run;
  const figures = [
    run.agent,
    origin && origin !== "studio" && `through ${client(origin)}`,
    ended && run.started_at && duration(secondsBetween(run.started_at, ended)),
    ended && usage.requests > 0 && tokens(usage),
    ended && usage.cost && dollars(usage.cost),
  ];
  const retry = onRetry && html`<${Button} kind="small" onClick=${onRetry}>Retry<//>`;
  return html`<footer>
    ${status === "failed" && html`<${Problem} message=${run.error.message}>${retry}<//>`}
    <${Correction} feedback=${conversation.feedback.get(run.run_id)} />
    <div class="meta">
      ${status === "completed"
        ? html`<span class="ratings">
            ${answer && html`<${CopyButton} text=${answer} label="Copy the answer" />`}
            <${Ratings} run=${run} conversation=${conversation} />
          </span>`
        : html`<${Status} of=${status} />`}
      <a href=${url`#/runs/${run.run_id}`} title="See the run">${figures.filter(Boolean).join(" · ")}</a>
    </div>
  </footer>`;
}
