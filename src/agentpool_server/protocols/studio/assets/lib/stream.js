// Follows server-sent events, and connects again whenever they break off.

import { ApiError, request } from "./api.js";
import { parse } from "./json.js";

const SILENT_FOR = 40_000; // the server sends a keep-alive every 15 seconds
const LONGEST_PAUSE = 4000;

/**
 * Resolves when `signal` aborts or `onEvent` returns true, and rejects if the server refuses. A hidden tab lets go of
 * its connection, since a browser has only six for all its tabs. So `onOpen` may be called often.
 */
export async function follow(path, { signal, onOpen, onEvent, onBreak }) {
  let pause = 250;
  while (!signal.aborted) {
    await visible(signal);
    const attempt = new AbortController();
    const either = AbortSignal.any([signal, attempt.signal]);
    document.addEventListener("visibilitychange", () => attempt.abort(), { signal: either });
    try {
      const response = await request("GET", path, { signal: either });
      await onOpen?.();
      pause = 250;
      for await (const event of eventsOf(response, attempt)) if (signal.aborted || (await onEvent(event))) return;
    } catch (error) {
      if (!(error instanceof ApiError) || (error.status >= 400 && error.status < 500 && error.status !== 429))
        throw error;
    } finally {
      attempt.abort();
    }
    if (signal.aborted || document.hidden) continue;
    onBreak?.();
    await new Promise((resolve) => setTimeout(resolve, pause));
    pause = Math.min(pause * 2, LONGEST_PAUSE);
  }
}

async function* eventsOf(response, attempt) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const watchdog = setTimeout(() => attempt.abort(), SILENT_FOR);
    const { value } = await reader.read().catch(() => ({}));
    clearTimeout(watchdog);
    if (value === undefined) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: ")) yield parse(line.slice(6));
  }
}

function visible(signal) {
  if (!document.hidden) return;
  return new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true, signal }));
}
