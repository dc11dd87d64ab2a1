// A conversation's turns. It stays scrolled to the bottom, unless the reader has scrolled up or came for a search hit.

import { InterruptCards } from "../interrupts/cards.js";
import { url } from "../lib/api.js";
import { count } from "../lib/format.js";
import { html, useApp, useEffect, useLayoutEffect, useRef } from "../lib/preact.js";
import { Empty, Loading, Problem, toast } from "../lib/states.js";
import { Button } from "../lib/widgets.js";
import { highlight } from "./hits.js";
import { titleOf } from "./sessions.js";
import { Turn, wasReplaced } from "./turn.js";

const BOTTOM_THRESHOLD = 80;

/** A `search` has a `phrase` and the id of its `hit`. A change of `sentCount` scrolls to the bottom. */
export function Thread({ conversation, session, search: { phrase, hit }, sentCount, actions }) {
  const { me } = useApp();
  const { history, turns, error } = conversation;
  const scroller = useRef(null);
  const position = useRef({ followsBottom: true, lastTop: 0 }).current;

  useLayoutEffect(() => {
    const element = scroller.current;
    const resizes = new ResizeObserver(() => position.followsBottom && (element.scrollTop = element.scrollHeight));
    [element, element.firstChild].forEach((watched) => resizes.observe(watched));
    return () => resizes.disconnect();
  }, []);
  useEffect(() => void (position.followsBottom = true), [sentCount]);

  // Earlier messages are added above, and must not move what is being read.
  const oldest = turns[0]?.key;
  useLayoutEffect(() => {
    if (position.fromEnd) scroller.current.scrollTop = scroller.current.scrollHeight - position.fromEnd;
    position.fromEnd = null;
  }, [oldest]);

  function onScroll({ currentTarget: { scrollHeight, scrollTop, clientHeight } }) {
    const isAtEnd = scrollHeight - scrollTop - clientHeight < BOTTOM_THRESHOLD;
    position.followsBottom = isAtEnd || (position.followsBottom && scrollTop >= position.lastTop);
    position.lastTop = scrollTop;
  }

  function showEarlier() {
    Object.assign(position, { followsBottom: false, fromEnd: scroller.current.scrollHeight - scroller.current.scrollTop });
    return conversation.readEarlier();
  }

  const hasHit = history.messages.some(({ id }) => id === hit);
  useEffect(() => {
    if (hit && !hasHit && history.hasEarlier) conversation.readEarlier().catch((error) => toast(error.message, "bad"));
  }, [hit, oldest]);
  useEffect(() => {
    if (!hasHit) return;
    position.followsBottom = false;
    scroller.current.querySelector(`[data-message="${CSS.escape(hit)}"]`)?.scrollIntoView({ block: "start" });
  }, [hit, hasHit]);
  useEffect(() => (phrase ? highlight(scroller.current, phrase) : undefined), [phrase, turns.length]);

  const approvals = [...conversation.interrupts.values()].filter(({ kind }) => kind === "approval");
  const scope = {
    conversation,
    members: Map.groupBy(conversation.members.values(), ({ runId }) => runId),
    approvals: Map.groupBy(approvals, ({ call_id }) => call_id),
  };
  const authorOf = ({ run }) => (run?.author ?? session.user) !== me.user && (run?.author ?? session.user);
  const show = (turn) =>
    html`<${Turn} key=${turn.key} turn=${turn} scope=${scope} author=${authorOf(turn)} actions=${actions}
      isLast=${turn === turns.at(-1)} />`;
  const lastCopied = conversation.isFork && turns.findLast(({ messages: [first] }) => first && !first.run_id);
  const showGroup = (group) => [
    wasReplaced(group[0])
      ? html`<details key=${`replaced ${group[0].key}`} class="replaced-turns" open=${group.some((it) => holds(it, hit))}>
          <summary>${count(group.length, "replaced turn")}</summary>
          <p class="hint">The model no longer sees this. What its tools did is not undone.</p>
          ${group.map(show)}
        </details>`
      : show(group[0]),
    group.includes(lastCopied) && html`<${ForkMark} source=${conversation.sources[0]} />`,
  ];
  return html`<div ref=${scroller} class="scroller" tabindex="0" onScroll=${onScroll}>
    <div class="column">
      <div class="earlier">
        ${!history.hasLoaded && !error && html`<${Loading} />`}
        ${history.hasEarlier && html`<${Button} kind="small" onClick=${showEarlier}>Show earlier messages<//>`}
        ${history.hasLoaded && !turns.length && html`<${Empty} title="Nothing has been said yet" />`}
      </div>
      <div class="thread" role="log" aria-label="Conversation" aria-live="off">${grouped(turns).flatMap(showGroup)}</div>
      <${InterruptCards} interrupts=${conversation.openInterrupts} />
      ${error && error.status !== 404 && html`<${Problem} message=${error.message} />`}
    </div>
  </div>`;
}

const holds = ({ messages }, messageId) => messages.some(({ id }) => id === messageId);

/** Each turn by itself, except that replaced turns in a row are one group. */
function grouped(turns) {
  const groups = [];
  for (const turn of turns) {
    if (groups.length && wasReplaced(turn) && wasReplaced(groups.at(-1)[0])) groups.at(-1).push(turn);
    else groups.push([turn]);
  }
  return groups;
}

const ForkMark = ({ source }) =>
  html`<p class="divider">
    <span class="clipped">
      Forked from ${source ? html`<a href=${url`#/chat/${source.id}`}>${titleOf(source)}</a>` : "a session that is gone"}
    </span>
  </p>`;
