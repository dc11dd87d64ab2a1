// What waits for this user, kept up to date. Its stream is also how Studio knows that the daemon is there.

import { get } from "../lib/api.js";
import { toast } from "../lib/states.js";
import { follow } from "../lib/stream.js";

const WHILE_HIDDEN = 20_000;

export class Waiting extends EventTarget {
  items = null;
  hasMore = false;
  isConnected = true;

  constructor(signal) {
    super();
    follow("/interrupts/events", {
      signal,
      onEvent: (event) => void (event.type === "interrupts_open" && this.#take(event)),
      onBreak: () => this.#announce(false),
    }).catch((error) => error.status === 401 || toast(error.message, "bad"));
    // A hidden tab has no stream, but its title still shows the count.
    const look = () =>
      get("/interrupts", { limit: 200 }).then(
        (page) => this.#take(page),
        () => this.#announce(false),
      );
    const timer = setInterval(() => document.hidden && look(), WHILE_HIDDEN);
    signal.addEventListener("abort", () => clearInterval(timer));
  }

  /** Call `listener` now and at each change. */
  watch(signal, listener) {
    this.addEventListener("change", listener, { signal });
    listener();
  }

  #take({ items, next }) {
    this.items = items;
    this.hasMore = next !== null;
    if (!this.isConnected) dispatchEvent(new Event("reconnected"));
    this.#announce(true);
  }

  #announce(isConnected) {
    this.isConnected = isConnected;
    this.dispatchEvent(new Event("change"));
  }
}
