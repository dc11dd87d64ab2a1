// A run's steps, model calls and tools on one time axis. A row opens to its input and output.

import { visitNames } from "../graph/visits.js";
import { getAll } from "../lib/api.js";
import { Code } from "../lib/code.js";
import { useData } from "../lib/data.js";
import { cost, dollars, duration, number, secondsBetween, tokens } from "../lib/format.js";
import { html, useApp } from "../lib/preact.js";
import { Empty, Notice } from "../lib/states.js";
import { Badge, Disclosure, Labelled, Tag, toneOf } from "../lib/widgets.js";
import { Failure } from "./failure.js";
import { ModelRequest } from "./request.js";

const KINDS = { step: "Step", agent: "Delegate", model: "Model", tool: "Tool" };
const FOR_ADMINS = "An admin also sees the system prompt, history, tools and settings.";
const NOT_RECORDED = "The request itself was not recorded, so this shows only the new messages and the answer.";
const EXTERNAL_KINDS = ["acp", "a2a", "agui"];

/** Names the run's agents that work in another process, whose model requests the pool never sees. */
export function ExternalAgentsNotice({ run, spans }) {
  const agents = useData(() => getAll("/agents"), []).data ?? [];
  const inRun = new Set([run.agent, run.speaker, ...spans.map(({ agent }) => agent)]);
  const names = agents.filter(({ name, kind }) => inRun.has(name) && EXTERNAL_KINDS.includes(kind)).map(({ name }) => name);
  if (!names.length) return null;
  return html`<${Notice}>
    The model requests of ${new Intl.ListFormat("en").format(names)} are made outside this pool, and are not disclosed to it.
    Any tools, tokens and cost shown for them are what was reported.
  <//>`;
}

export function Timeline({ run, spans, checkpoints }) {
  if (!spans.length) {
    const title = run.status === "completed" ? "No step, model request or tool call was recorded" : "No step, model or tool has finished";
    return html`<${Empty} title=${title} />`;
  }
  const from = new Date(run.started_at ?? run.created_at).getTime();
  const until = Math.max(new Date(run.ended_at ?? Date.now()).getTime(), from + 1);
  const percentOf = (time) => Math.min(Math.max(((time ? new Date(time) : until) - from) / (until - from), 0), 1) * 100;
  const names = visitNames(checkpoints);
  const row = ([span, depth]) =>
    html`<${Row} key=${span.request_id ?? span.id} runId=${run.run_id} span=${span}
      name=${names.get(span.id) ?? span.name} depth=${depth} percentOf=${percentOf} />`;
  return html`<div class="timeline">${inTreeOrder(spans).map(row)}</div>`;
}

function inTreeOrder(spans) {
  const ids = new Set(spans.map(({ id }) => id));
  const children = Map.groupBy(spans, (span) => (ids.has(span.parent_id) ? span.parent_id : null));
  const walk = (id, depth) => (children.get(id) ?? []).flatMap((span) => [[span, depth], ...walk(span.id, depth + 1)]);
  return walk(null, 0);
}

function Row({ runId, span, name, depth, percentOf }) {
  const { kind, status, usage, reused, attempt, started_at: start, ended_at: end } = span;
  const used = usage?.requests > 0 && [tokens(usage), usage.cost && dollars(usage.cost)].filter(Boolean).join(" · ");
  const bar = `left: ${Math.min(percentOf(start), 99)}%; width: ${percentOf(end) - percentOf(start)}%`;
  const label = kind === "tool" && status === "cancelled" ? "May have taken effect" : undefined;
  const summary = html`<div class="name" style="padding-left: ${Math.min(depth, 6) * 16}px">
      <span class="kind">${KINDS[kind]}</span>
      <span class="clipped">${kind === "model" && name === "model" ? `of ${span.agent}` : name}</span>
      ${reused && html`<${Tag}>Reused<//>`}${attempt > 1 && html`<${Tag}>Attempt ${attempt}<//>`}
      ${status !== "completed" && html`<${Badge} status=${status} label=${label} />`}
    </div>
    <div class="track"><i style=${bar} data-kind=${kind} data-tone=${toneOf(status)} /></div>
    <div class="figures"><span>${used}</span><span>${!reused && duration(secondsBetween(start, end))}</span></div>`;
  return html`<${Disclosure} class="span" summary=${summary}><${Details} runId=${runId} span=${span} /><//>`;
}

const shown = (label, value) => html`<${Labelled} label=${label}><${Code} value=${value} /><//>`;

function Details({ runId, span }) {
  const { me } = useApp();
  const { kind, agent, input, output, usage, request_id: requestId } = span;
  const isModel = kind === "model";
  return html`<p class="meta">
      <span>By ${agent}</span>
      ${usage?.requests > 0 && html`<span>${tokenDetails(usage)}</span><span>Cost: ${cost(usage)}</span>`}
    </p>
    <${Failure} of=${span} />
    ${requestId && me.isAdmin
      ? html`<${ModelRequest} runId=${runId} id=${requestId} />`
      : html`<div class="pair">
            <div class="stack">${input !== null && (isModel ? modelInput(input) : shown("Input", input))}</div>
            <div class="stack">${output !== null && (isModel ? modelOutput(output) : shown("Output", output))}</div>
          </div>
          ${isModel && html`<p class="hint">${requestId ? FOR_ADMINS : NOT_RECORDED}</p>`}`}`;
}

function tokenDetails({ input_tokens: input, output_tokens: output, cached_tokens: cached, reasoning_tokens: reasoning }) {
  const share = (amount, name) => (amount ? ` (${number(amount)} ${name})` : "");
  return `${number(input)} tokens in${share(cached, "cached")}, ${number(output)} out${share(reasoning, "reasoning")}`;
}

const modelInput = (messages) =>
  messages.map(({ role, name, content }) => shown(role === "tool" ? `New result of ${name}` : "New message", content));

const modelOutput = ({ reasoning, text, tool_calls: calls }) => [
  reasoning && shown("Reasoning", reasoning),
  text && shown("Output", text),
  calls.map((call) => shown(`Call of ${call.name}`, call.arguments)),
];
