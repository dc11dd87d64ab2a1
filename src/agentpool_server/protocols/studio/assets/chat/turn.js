// One run in a session: its prompt, its members' work, its replies and how it ended.

import { url } from "../lib/api.js";
import { client, dollars, duration, secondsBetween, tokens } from "../lib/format.js";
import { html, useEffect, useRef } from "../lib/preact.js";
import { Problem } from "../lib/states.js";
import { Badge, Button, CopyButton, Disclosure, IconButton } from "../lib/widgets.js";
import { hasEnded } from "./history.js";
import { Bubble, promptText, Reply, textOf, ToolCall } from "./parts.js";
import { Prompt } from "./prompt.js";
import { Correction, Ratings } from "./ratings.js";
import { Sources } from "./sources.js";

export const wasReplaced = ({ messages }) => messages.length > 0 && messages.every(({ replaced }) => replaced);

/**
 * `scope` holds the `conversation`, with its `members` by run and its `approvals` by call. `actions` has
 * `fork`, and `resend` unless a run is under way.
 */
export function Turn({ turn, scope, author, actions, isLast }) {
  const [{ key, run }, { conversation }] = [turn, scope];
  const isReplaced = wasReplaced(turn);
  const messages = turn.messages.filter(({ replaced }) => isReplaced || !replaced);
  const firstReply = messages.findIndex(({ role }) => role !== "user");
  const stored = firstReply < 0 ? messages : messages.slice(0, firstReply);
  const prompts = stored.length || !run?.prompt ? stored : [{ id: key, parts: [{ type: "text", text: run.prompt }] }];
  const answer = messages.findLast(({ role }) => role === "assistant");
  const { fork, resend } = (!isReplaced && actions) || {};
  const replace = resend && ((message, text, key) => resend(run, message.parts, { text, key, replaces: message.id }));
  const isOver = !run || hasEnded(run);
  const lastPrompt = messages.findLast(({ role }) => role === "user");
  const [mayRepeat, repeatKey] = [isLast && isOver && resend, `repeat ${conversation.sessionId} ${key}`];
  const offers = {
    retry: mayRepeat && prompts.length > 0 && (() => resend(run, prompts.flatMap((it) => it.parts), { key: repeatKey })),
    regenerate: mayRepeat && lastPrompt && run?.status !== "failed" && (() => replace(lastPrompt, undefined, repeatKey)),
    fork: fork && isOver && messages.length > 0 && (() => fork(messages.at(-1).id)),
  };
  const taken = messages.slice(stored.length).flatMap(({ role, parts }) => (role === "user" ? [promptText(parts)] : []));
  const unread = isOver ? [] : conversation.steering.filter(({ runId, text }) => runId === key && !taken.includes(text));
  return html`<section class=${isReplaced ? "turn replaced" : "turn"}>
    ${prompts.map((it) => html`<${Prompt} key=${it.id} message=${it} author=${author} onReplace=${stored.length > 0 && replace} />`)}
    <${Work} sessionId=${conversation.sessionId} runId=${key} messages=${messages.slice(stored.length)}
      plan=${conversation.plans.get(key)} agent=${run?.agent} status=${run?.status} scope=${scope} />
    ${unread.map(({ text }) => html`<${Bubble} message=${{ parts: [{ type: "text", text }] }} author="Not read yet" />`)}
    <${Outcome} run=${run} answer=${textOf(answer?.parts ?? [])} conversation=${conversation} offers=${offers} />
  </section>`;
}

/** What one session did in a run: the session that is open, or a member's. */
function Work({ sessionId, runId, agent, messages, plan, status, scope }) {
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

  let speaker = agent;
  function show(message) {
    if (message.role === "user") return html`<${Bubble} key=${message.id} message=${message} />`;
    if (message.role !== "assistant") return null;
    const takesOver = speaker && message.node && message.node !== speaker;
    speaker = message.node ?? speaker;
    const reply = html`<${Reply} message=${message} />`;
    // A parallel team's answer is its members' answers under their names, which the columns already show.
    const repeatsTeam = team.length > 1 && team.some(({ agent }) => textOf(message.parts).startsWith(`## ${agent}\n\n`));
    return html`<div key=${message.id} class="replies">
      ${takesOver && html`<p class="divider speaker"><span><strong>${speaker}</strong> answers</span></p>`}
      ${repeatsTeam ? html`<${Disclosure} class="combined" summary="As one answer">${reply}<//>` : reply}
      ${message.parts.filter(({ type }) => type === "tool_call").map(showCall)}
    </div>`;
  }

  return html`<${Members} members=${team} scope=${scope} />
    ${messages.map(show)}
    <${Sources} passages=${[...results.values()].flatMap(({ sources }) => sources)} />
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
      <${Work} sessionId=${member.id} runId=${member.runId} agent=${member.agent} messages=${messages}
        status=${status ?? run?.status} plan=${conversation.plans.get(member.id)} scope=${scope} />
      ${member.error && html`<${Problem} message=${member.error.message} />`}
    </div>
  </section>`;
}

const Status = ({ of }) => html`<${Badge} status=${of} label=${of === "cancelled" ? "Stopped" : undefined} />`;

/** A turn that was imported has no `run`. */
function Outcome({ run, answer, conversation, offers: { retry, regenerate, fork } }) {
  const status = run?.status ?? "completed";
  return html`<footer>
    ${status === "failed" &&
    html`<${Problem} message=${run.error.message}>${retry && html`<${Button} kind="small" onClick=${retry}>Retry<//>`}<//>`}
    <${Correction} feedback=${conversation.feedback.get(run?.run_id)} />
    <div class="meta">
      ${status !== "completed" && html`<${Status} of=${status} />`}
      <span class="ratings">
        ${answer && (!run || hasEnded(run)) && html`<${CopyButton} text=${answer} label="Copy the answer" />`}
        ${status === "completed" && conversation.runs.has(run?.run_id) &&
        html`<${Ratings} run=${run} conversation=${conversation} />`}
        ${regenerate && html`<${IconButton} icon="again" label="Regenerate" onClick=${regenerate} />`}
        ${fork && html`<${IconButton} icon="fork" label="Fork from here" onClick=${fork} />`}
      </span>
      ${run && html`<a href=${url`#/runs/${run.run_id}`} title="See the run">${figuresOf(run)}</a>`}
    </div>
  </footer>`;
}

function figuresOf(run) {
  const { usage, origin, ended_at: ended } = run;
  const figures = [
    run.speaker ?? run.agent,
    origin && origin !== "studio" && `through ${client(origin)}`,
    ended && run.started_at && duration(secondsBetween(run.started_at, ended)),
    ended && usage.requests > 0 && tokens(usage),
    ended && usage.cost && dollars(usage.cost),
  ];
  return figures.filter(Boolean).join(" · ");
}
