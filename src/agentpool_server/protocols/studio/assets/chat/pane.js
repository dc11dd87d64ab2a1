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
import { promptText } from "./parts.js";
import { Thread } from "./thread.js";

const PLACEHOLDERS = {
  question: "Write your answer",
  approval: "Write “approve”, or “reject” and your reason",
  sign_in: "Sign in above, or write something else",
};

/** `wanted` is the agent that the address names. */
export function NewChat({ agents, wanted }) {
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
export function OpenChat({ session, isDeleted, agents, search, onActivity }) {
  const { me } = useApp();
  const conversation = useUpdates(useMemo(() => new Conversation(session, me.user), []));
  useAbortable((signal) => {
    conversation.addEventListener("activity", onActivity, { signal });
    conversation.connect(signal);
  }, []);
  const [sentCount, setSentCount] = useState(0);
  const drafting = useDraft(`chat ${session.id}`, EMPTY_DRAFT);
  const name = drafting[0].agent ?? session.agent ?? me.default_agent;
  const agent = agents.find((it) => it.name === name);
  const asked = conversation.openInterrupts.find((it) => it.kind in PLACEHOLDERS && !whyNotAllowed(it, me));

  async function sending(pending) {
    await pending.finally(onActivity);
    setSentCount((count) => count + 1);
    conversation.refresh();
  }

  function send(message) {
    const answer = asked && !message.files.length && typedAnswer(asked, message.text.trim());
    const start = () => invoke(agent, session.id, message);
    // A run that has just ended, or that the user may not steer, leaves the message to a run of its own.
    const orStart = (error) => ([403, 409].includes(error.status) ? start() : Promise.reject(error));
    if (answer) return sending(sendAnswer(asked, answer));
    const isData = agent && typeof inputFor(agent, message.text) !== "string";
    return sending(message.steers && !isData ? conversation.steer(message.steers, message).catch(orStart) : start());
  }

  /** Send a stored prompt again, to the agent that got it. */
  function resend(run, parts, { text = promptText(parts), ...rest }) {
    if (parts.some(({ type, data }) => type === "file" && !data))
      throw new Error("This has a file that Studio cannot send again. Write a new message instead.");
    const files = parts.filter(({ data }) => data).map(({ media_type, data, name }) => ({ media_type, data, name }));
    return sending(invoke(run ? agents.find((it) => it.name === run.agent) : agent, session.id, { text, files, ...rest }));
  }

  async function fork(at) {
    navigate(url`#/chat/${(await post(url`/sessions/${session.id}/fork`, { at })).id}`);
    onActivity();
  }

  const { activeRun } = conversation;
  const isWorking = activeRun && activeRun.status !== "waiting";
  const actions = !isDeleted && !session.parent_id && { fork, resend: !isWorking && resend };
  const steers = isWorking && activeRun.agent === name ? activeRun.run_id : null;
  const lastRun = conversation.turns.at(-1)?.run;
  const speaker = lastRun?.agent === name && lastRun.speaker !== name && lastRun.speaker;
  const { openInterrupts: open } = conversation;
  const waitsForOthers = open.length > 0 && open.every((it) => whyNotAllowed(it, me));
  const placeholder =
    PLACEHOLDERS[asked?.kind] ||
    (steers && "Add to your request while it runs") ||
    (waitsForOthers && "You can go on writing while that waits") ||
    (speaker ? `Write to ${speaker}` : "Write a message");
  const stop = activeRun && (() => post(url`/runs/${activeRun.run_id}/cancel`));
  const unsent = drafting[0].text;
  return html`<${Thread} conversation=${conversation} session=${session} search=${search} sentCount=${sentCount}
      actions=${actions} />
    <div class="column stack">
      ${isDeleted
        ? html`<${Notice}><span>This session has been deleted.</span><a class="button small" href="#/chat">New chat</a><//>
            ${unsent && html`<p class="plain muted">Not sent: ${unsent}</p>`}`
        : html`${!agent && html`<${MissingAgent} name=${name} />`}
            <${Composer} drafting=${drafting} agents=${agents} agent=${agent} onSend=${send} onStop=${stop}
              steers=${steers} placeholder=${placeholder} />`}
    </div>`;
}

const MissingAgent = ({ name }) =>
  html`<${Notice}>The agent ${name} has been deleted, or is not one that you may use. Choose another to go on.<//>`;

async function invoke(agent, sessionId, { text, files, key, replaces }) {
  if (!agent) throw new Error("Choose an agent first.");
  const body = { input: inputFor(agent, text), files, session_id: sessionId, replace_from: replaces };
  return startRun(url`/agents/${agent.name}/invoke`, body, key);
}
