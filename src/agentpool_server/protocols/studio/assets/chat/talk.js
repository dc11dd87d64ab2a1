// The open session, or the start of a new one, with the message box.

import { sendAnswer, typedAnswer, whyNotAllowed } from "../interrupts/answers.js";
import { currentAddress, navigate } from "../lib/address.js";
import { post, startRun, url } from "../lib/api.js";
import { useDraft } from "../lib/drafts.js";
import { inputFor } from "../lib/format.js";
import { html, useAbortable, useApp, useMemo, useState, useUpdates } from "../lib/preact.js";
import { Empty, Notice } from "../lib/states.js";
import { Composer, EMPTY_DRAFT } from "./composer.js";
import { Conversation } from "./conversation.js";
import { textOf } from "./parts.js";
import { Thread } from "./thread.js";

const PLACEHOLDERS = { question: "Write your answer", approval: "Write “approve”, or “reject” and your reason" };

/** `wanted` is the agent that the address names. */
export function NewTalk({ agents, wanted }) {
  const { me } = useApp();
  const drafting = useDraft(`chat with ${wanted ?? ""}`, EMPTY_DRAFT);
  const name = drafting[0].agent ?? wanted ?? me.default_agent;
  const agent = agents.find((it) => it.name === name);

  async function send(message) {
    const run = await invoke(agent, null, message);
    if (currentAddress().path === "/chat") navigate(url`#/chat/${run.session_id}`);
  }

  return html`<div class="scroller welcome">
      ${agent && html`<${Empty} title="Talk to ${agent.display_name}" about=${agent.description} />`}
    </div>
    <div class="column stack">
      ${!agent && html`<${MissingAgent} name=${name} />`}
      <${Composer} drafting=${drafting} agents=${agents} agent=${agent} placeholder="Write a message" onSend=${send} />
    </div>`;
}

/** `onActivity` is called when a run starts, waits or ends, and when the session turns out to be gone. */
export function OpenTalk({ session, isDeleted, agents, search, onActivity }) {
  const { me } = useApp();
  const conversation = useUpdates(useMemo(() => new Conversation(session.id, me.user), []));
  useAbortable((signal) => {
    conversation.addEventListener("activity", onActivity, { signal });
    conversation.connect(signal);
  }, []);
  const [sentCount, setSentCount] = useState(0);
  const drafting = useDraft(`chat ${session.id}`, EMPTY_DRAFT);
  const name = drafting[0].agent ?? session.agent ?? me.default_agent;
  const agent = agents.find((it) => it.name === name);
  const asked = conversation.openInterrupts.find((it) => it.kind in PLACEHOLDERS && !whyNotAllowed(it, me));

  async function send(message, to = agent) {
    const answer = asked && !message.files.length && typedAnswer(asked, message.text.trim());
    await (answer ? sendAnswer(asked, answer) : invoke(to, session.id, message)).finally(onActivity);
    setSentCount((count) => count + 1);
    conversation.refresh();
  }

  function retry(run, parts) {
    const files = parts.filter(({ data }) => data).map(({ media_type, data, name }) => ({ media_type, data, name }));
    const key = `retry ${run.run_id}`;
    return send({ text: textOf(parts), files, key }, agents.find((it) => it.name === run.agent) ?? null);
  }

  const { activeRun } = conversation;
  const stop = activeRun && (() => post(url`/runs/${activeRun.run_id}/cancel`));
  const unsent = drafting[0].text;
  return html`<${Thread} conversation=${conversation} session=${session} search=${search} sentCount=${sentCount}
      onRetry=${!isDeleted && retry} />
    <div class="column stack">
      ${isDeleted
        ? html`<${Notice}><span>This session has been deleted.</span><a class="button small" href="#/chat">New chat</a><//>
            ${unsent && html`<p class="plain muted">Not sent: ${unsent}</p>`}`
        : html`${!agent && html`<${MissingAgent} name=${name} />`}
            <${Composer} drafting=${drafting} agents=${agents} agent=${agent} onSend=${send} onStop=${stop}
              placeholder=${PLACEHOLDERS[asked?.kind] ?? "Write a message"} />`}
    </div>`;
}

const MissingAgent = ({ name }) =>
  html`<${Notice}>The agent ${name} has been deleted, or is not one that you may use. Choose another to go on.<//>`;

async function invoke(agent, sessionId, { text, files, key }) {
  if (!agent) throw new Error("Choose an agent first.");
  return startRun(url`/agents/${agent.name}/invoke`, { input: inputFor(agent, text), files, session_id: sessionId }, key);
}
