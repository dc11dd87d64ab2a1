// Hooks that read from the API, and keep what they read up to date.

import { get } from "./api.js";
import { useAbortable, useEffect, useMemo, useRef, useState } from "./preact.js";

const POLL_INTERVAL = 3000;

/**
 * `{data, error, reload}` for the async `read`, which is called again when `keys` change and after a reconnection.
 * `data` is undefined until it has loaded. With `poll` it is also read every few seconds, since a browser has too few
 * connections to give each view a stream.
 */
export function useData(read, keys, { poll = false } = {}) {
  const [state, setState] = useState({});
  const current = useRef({}).current;
  const key = JSON.stringify(keys);
  Object.assign(current, { read, key });

  async function reload() {
    const { read, key } = current;
    const attempt = (current.attempt = {});
    const result = await read().then(
      (data) => ({ data }),
      (error) => ({ error }),
    );
    if (current.attempt !== attempt) return;
    current.attempt = null;
    if (result.error && result.error.status === undefined) console.error(result.error);
    // What is shown stays through an outage, which the banner reports.
    setState((old) => (result.error?.isTransient && old.key === key && "data" in old ? old : { ...result, key }));
  }

  useAbortable((signal) => (reload(), addEventListener("reconnected", reload, { signal })), [key]);
  const shown = state.key === key ? state : {};
  const isPolling = poll && (!shown.error || shown.error.isTransient);
  useEffect(() => {
    if (!isPolling) return;
    const timer = setInterval(() => document.hidden || current.attempt || reload(), POLL_INTERVAL);
    return () => clearInterval(timer);
  }, [isPolling]);
  return { data: shown.data, error: shown.error, reload };
}

/** Like `useData` for a list, whose `data` is its items. `more` loads another page, and is null after the last. */
export function usePages(path, query = {}, { poll = false } = {}) {
  const wanted = useMemo(() => ({ pages: 1 }), [path, JSON.stringify(query)]);
  useEffect(() => () => void (wanted.pages = 0), [wanted]); // a search that was replaced reads no further

  async function read() {
    let [items, after, pages] = [[], undefined, 0];
    do {
      const page = await get(path, { ...query, after });
      [items, after] = [[...items, ...page.items], page.next];
      if (page.items.length) pages++; // a search may give an empty page before its last
    } while (after && pages < wanted.pages);
    return { items, hasMore: Boolean(after) };
  }

  const { data, error, reload } = useData(read, [path, query], { poll: poll && wanted.pages === 1 });
  return { data: data?.items, error, reload, more: data?.hasMore ? () => (wanted.pages++, reload()) : null };
}

/** `value`, once it has stayed the same for `wait` milliseconds. */
export function useDebounced(value, wait = 200) {
  const [settled, setSettled] = useState(value);
  useEffect(() => {
    const timer = setTimeout(() => setSettled(value), wait);
    return () => clearTimeout(timer);
  }, [value]);
  return settled;
}

/** Wrap async `work` so that calls made while it runs cause one more run, `rest` milliseconds later. */
export function coalesced(work, rest = 0) {
  let running = false;
  let again = false;
  return async () => {
    again = true;
    if (running) return;
    running = true;
    try {
      while (again) {
        again = false;
        await work();
        await new Promise((resolve) => setTimeout(resolve, rest));
      }
    } finally {
      running = false;
    }
  };
}
