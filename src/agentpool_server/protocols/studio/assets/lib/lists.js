// Lists that load further pages, or poll for changes.

import { get } from "./api.js";
import { coalesced, h } from "./dom.js";
import { asyncView } from "./states.js";
import { button, rowsOf, table } from "./widgets.js";

/** A table of a list's `first` page, with a button for each further one. */
export function pagedTable(columns, first, path, query) {
  const element = table(columns, first.items);
  let after = first.next;
  const more = button("Show more", async () => {
    const page = await get(path, { ...query, after });
    element.tBodies[0].append(...rowsOf(columns, page.items));
    if (!(after = page.next)) more.remove();
  });
  return h(".stack", element, after && h(".actions", more));
}

const POLL_INTERVAL = 3000;

/**
 * An `asyncView` of `render(await read())` that polls for changes, as a browser has too few connections to give each
 * list a stream. Polling pauses while `isSuspended()`, while the list has the keyboard's focus, and from a click on
 * one of its buttons until `reload()`.
 */
export function polledList(read, render, { signal, element, isSuspended }) {
  let [shownJson, isExtended] = [null, false];
  const list = asyncView(async () => {
    const data = await read();
    [shownJson, isExtended] = [JSON.stringify(data), false];
    return render(data);
  }, element);
  list.addEventListener("click", (event) => (isExtended ||= Boolean(event.target.closest("button"))));

  const isInUse = () => isExtended || isSuspended?.() || list.querySelector(":focus-visible");
  const poll = coalesced(async () => {
    if (document.hidden || isInUse()) return;
    const data = await read().catch(() => null); // the banner reports a daemon that is unreachable
    if (data && JSON.stringify(data) !== shownJson && !isInUse()) await list.reload();
  });
  const timer = setInterval(() => (signal.aborted ? clearInterval(timer) : poll()), POLL_INTERVAL);
  return list;
}
