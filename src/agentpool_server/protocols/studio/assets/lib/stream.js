// Follows server-sent events, and reconnects whenever the stream breaks.

import { request } from "./api.js";
import { parse } from "./json.js";

const IDLE_TIMEOUT = 40_000; // the server sends a keep-alive every 15 seconds
const MAX_RETRY_DELAY = 4000;

/**
 * Resolves when `signal` aborts or `onEvent` returns true, and rejects if the server refuses. A hidden tab
 * disconnects, since a browser has only six connections for all its tabs. So `onOpen` may be called often.
 */
export async function follow(path, { signal, onOpen, onEvent, onDisconnect }) {
  let delay = 250;
  while (!signal.aborted) {
    await untilVisible(signal);
    const attempt = new AbortController();
    const either = AbortSignal.any([signal, attempt.signal]);
    document.addEventListener("visibilitychange", () => attempt.abort(), { signal: either });
    try {
      const response = await request("GET", path, { signal: either });
      await onOpen?.();
      delay = 250;
      for await (const event of readEvents(response, attempt)) if (signal.aborted || (await onEvent(event))) return;
    } catch (error) {
      if (!error.isTransient) throw error;
    } finally {
      attempt.abort();
    }
    if (signal.aborted || document.hidden) continue;
    onDisconnect?.();
    await new Promise((resolve) => setTimeout(resolve, delay));
    delay = Math.min(delay * 2, MAX_RETRY_DELAY);
  }
}

async function* readEvents(response, attempt) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let [rest, id] = ["", ""];
  while (true) {
    const watchdog = setTimeout(() => attempt.abort(), IDLE_TIMEOUT);
    const { value } = await reader.read().catch(() => ({}));
    clearTimeout(watchdog);
    if (value === undefined) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line.startsWith("id: ")) id = line.slice(4);
      // An id is a cursor, which begins with its run's id. A session's runs may take turns on one stream.
      if (line.startsWith("data: ")) yield { run_id: id.split(".")[0], ...parse(line.slice(6)) };
    }
  }
}

function untilVisible(signal) {
  if (!document.hidden) return;
  return new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true, signal }));
}
