// The user's open interrupts, kept up to date. Their stream also shows whether the daemon is reachable.

import { get } from "../lib/api.js";
import { toast } from "../lib/states.js";
import { follow } from "../lib/stream.js";

const HIDDEN_POLL_INTERVAL = 20_000;

export class OpenInterrupts extends EventTarget {
  items = null;
  hasMore = false;
  isConnected = true;

  connect(signal) {
    follow("/interrupts/events", {
      signal,
      onEvent: (event) => void (event.type === "interrupts_open" && this.#setPage(event)),
      onDisconnect: () => this.#notify(false),
    }).catch((error) => error.status === 401 || toast(error.message, "bad"));
    // A hidden tab has no stream, but its title still shows the count.
    const poll = () =>
      get("/interrupts", { limit: 200 }).then(
        (page) => this.#setPage(page),
        () => this.#notify(false),
      );
    const timer = setInterval(() => document.hidden && poll(), HIDDEN_POLL_INTERVAL);
    signal.addEventListener("abort", () => clearInterval(timer));
  }

  #setPage({ items, next }) {
    this.items = items;
    this.hasMore = next !== null;
    if (!this.isConnected) dispatchEvent(new Event("reconnected"));
    this.#notify(true);
  }

  #notify(isConnected) {
    this.isConnected = isConnected;
    this.dispatchEvent(new Event("change"));
  }
}
