// The view layer: Preact, with htm's templates in place of JSX. A string in a template is always text.

import { createContext, h } from "preact";
import htm from "../vendor/htm/htm.mjs";
import { useContext, useEffect, useReducer } from "../vendor/preact/hooks.mjs";

export { h, render } from "preact";
export * from "../vendor/preact/hooks.mjs";

export const html = htm.bind(h);

export const AppContext = createContext();

/** `me` is the caller, from `GET /me`, and `interrupts` is the `OpenInterrupts`. */
export const useApp = () => useContext(AppContext);

/** Render again whenever `source` dispatches the event. */
export function useUpdates(source, event = "change") {
  const [, update] = useReducer((count) => count + 1, 0);
  useEffect(() => {
    source.addEventListener(event, update);
    update(); // it may have changed since the render
    return () => source.removeEventListener(event, update);
  }, [source, event]);
  return source;
}

/** An effect that gets a signal, which aborts when the component goes or `keys` change. */
export function useAbortable(effect, keys) {
  useEffect(() => {
    const controller = new AbortController();
    effect(controller.signal);
    return () => controller.abort();
  }, keys);
}
