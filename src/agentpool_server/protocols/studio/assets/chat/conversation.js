// One session, live: it keeps the thread in step with the daemon, and the view at the thread's end.

import { interruptCards } from "../interrupts/cards.js";
import { all, at, get } from "../lib/api.js";
import { coalesced, fill, h } from "../lib/dom.js";
import { empty, loading, problem, toast } from "../lib/states.js";
import { follow } from "../lib/stream.js";
import { button } from "../lib/widgets.js";
import { History } from "./history.js";
import { Ratings } from "./ratings.js";
import { Thread } from "./thread.js";

const NEAR_THE_END = 80;

/** `onChange` is called when a run starts, waits or ends. */
export function conversation(sessionId, { me, signal, onChange }) {
  const history = new History(sessionId);
  const ratings = new Ratings(sessionId, me.user);
  const thread = new Thread(sessionId, ratings);
  const cards = interruptCards(me);
  const top = h(".earlier", loading());
  const content = h(".column", top, thread.element, cards);
  const element = h(".scroller", { tabindex: 0 }, content);
  let children = [];
  let sticks = true;

  const earlier = button(
    "Show earlier messages",
    async () => {
      const stretch = await history.earlier();
      const fromEnd = element.scrollHeight - element.scrollTop;
      sticks = false;
      thread.show(stretch, children, true);
      showTop();
      element.scrollTop = element.scrollHeight - fromEnd;
    },
    "small",
  );

  function showTop() {
    if (history.hasEarlier) return earlier.isConnected || fill(top, earlier);
    fill(top, !thread.element.firstChild && empty("Nothing has been said yet"));
  }

  async function read(withMembers) {
    if (withMembers) [{ children }] = await Promise.all([get(at`/sessions/${sessionId}/lineage`), ratings.read()]);
    thread.show(await (history.isBegun ? history.later() : history.earlier()), withMembers ? children : []);
    cards.show(await all("/interrupts", { session_id: sessionId }));
    showTop();
    onChange();
  }

  // One reading at a time. If one fails the stream has broken too, and the next connection reads again.
  let reading = Promise.resolve();
  const inTurn = (withMembers) => (reading = reading.catch(() => {}).then(() => read(withMembers)));
  const refresh = coalesced(() => inTurn(false).catch((error) => error.status === 0 || toast(error.message, "bad")));

  follow(at`/sessions/${sessionId}/events`, {
    signal,
    onOpen: () => (thread.dropUnfinished(), inTurn(true)),
    onEvent: (event) => {
      if (thread.handle(event) || event.type === "interrupt_closed") (onChange(), refresh());
    },
  }).catch((error) => fill(top, problem(error.message)));

  let last = 0;
  element.addEventListener("scroll", () => {
    const isAtEnd = element.scrollHeight - element.scrollTop - element.clientHeight < NEAR_THE_END;
    sticks = isAtEnd || (sticks && element.scrollTop >= last);
    last = element.scrollTop;
  });
  const resizes = new ResizeObserver(() => sticks && (element.scrollTop = element.scrollHeight));
  [content, element].forEach((watched) => resizes.observe(watched));
  signal.addEventListener("abort", () => resizes.disconnect());

  return {
    element,
    thread,
    sent() {
      sticks = true;
      refresh();
    },
  };
}
