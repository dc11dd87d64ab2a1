// A list that keeps up with the daemon by asking it. A browser has too few connections to give each list a stream.

import { coalesced } from "./dom.js";
import { loaded } from "./states.js";

const EVERY = 3000;

/**
 * As `loaded`, of `render(await read())`, and shown again when that has changed. It holds still while `isHeld()`, while
 * the keyboard is in it, and from a click on one of its buttons, such as "Show more", until `reload()`.
 */
export function fresh(read, render, { signal, element, isHeld }) {
  let [shown, isExtended] = [null, false];
  const list = loaded(async () => {
    const found = await read();
    [shown, isExtended] = [JSON.stringify(found), false];
    return render(found);
  }, element);
  list.addEventListener("click", (event) => (isExtended ||= Boolean(event.target.closest("button"))));

  const isInUse = () => isExtended || isHeld?.() || list.querySelector(":focus-visible");
  const look = coalesced(async () => {
    if (document.hidden || isInUse()) return;
    const found = await read().catch(() => null); // the banner tells of a daemon that is away
    if (found && JSON.stringify(found) !== shown && !isInUse()) await list.reload();
  });
  const timer = setInterval(() => (signal.aborted ? clearInterval(timer) : look()), EVERY);
  return list;
}
