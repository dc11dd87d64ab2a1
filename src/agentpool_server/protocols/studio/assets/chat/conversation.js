// A session's live view. It keeps the thread up to date, and scrolled to the bottom.

import { interruptCards } from "../interrupts/cards.js";
import { get, getAll, url } from "../lib/api.js";
import { coalesced, fill, h } from "../lib/dom.js";
import { emptyState, errorNotice, loading, toast } from "../lib/states.js";
import { follow } from "../lib/stream.js";
import { button } from "../lib/widgets.js";
import { History } from "./history.js";
import { Ratings } from "./ratings.js";
import { Thread } from "./thread.js";

const BOTTOM_THRESHOLD = 80;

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
  let followsBottom = true;

  const earlier = button(
    "Show earlier messages",
    async () => {
      const page = await history.earlier();
      const fromEnd = element.scrollHeight - element.scrollTop;
      followsBottom = false;
      thread.show(page, children, true);
      showTop();
      element.scrollTop = element.scrollHeight - fromEnd;
    },
    "small",
  );

  function showTop() {
    if (history.hasEarlier) return earlier.isConnected || fill(top, earlier);
    fill(top, !thread.element.firstChild && emptyState("Nothing has been said yet"));
  }

  async function read(withMembers) {
    if (withMembers) [{ children }] = await Promise.all([get(url`/sessions/${sessionId}/lineage`), ratings.read()]);
    thread.show(await (history.hasLoaded ? history.later() : history.earlier()), withMembers ? children : []);
    cards.show(await getAll("/interrupts", { session_id: sessionId }));
    showTop();
    onChange();
  }

  // Reads run one at a time. If one fails the stream has broken too, and reconnecting reads again.
  let reading = Promise.resolve();
  const queueRead = (withMembers) => (reading = reading.catch(() => {}).then(() => read(withMembers)));
  const refresh = coalesced(() => queueRead(false).catch((error) => error.status === 0 || toast(error.message, "bad")));

  follow(url`/sessions/${sessionId}/events`, {
    signal,
    onOpen: () => (thread.dropUnfinished(), queueRead(true)),
    onEvent: (event) => {
      if (thread.handle(event) || event.type === "interrupt_closed") (onChange(), refresh());
    },
  }).catch((error) => fill(top, errorNotice(error.message)));

  let last = 0;
  element.addEventListener("scroll", () => {
    const isAtEnd = element.scrollHeight - element.scrollTop - element.clientHeight < BOTTOM_THRESHOLD;
    followsBottom = isAtEnd || (followsBottom && element.scrollTop >= last);
    last = element.scrollTop;
  });
  const resizes = new ResizeObserver(() => followsBottom && (element.scrollTop = element.scrollHeight));
  [content, element].forEach((watched) => resizes.observe(watched));
  signal.addEventListener("abort", () => resizes.disconnect());

  return {
    element,
    thread,
    sent() {
      followsBottom = true;
      refresh();
    },
  };
}
