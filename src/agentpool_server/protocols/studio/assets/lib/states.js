// The loading, empty and error states of views, and the feedback of actions.

import { currentAddress } from "./address.js";
import { html, useRef, useState } from "./preact.js";

export const Loading = () => html`<div class="loading" role="status" aria-label="Loading"><i /><i /><i /></div>`;

export const Empty = ({ title, about, children }) =>
  html`<div class="empty"><h2>${title}</h2>${about && html`<p>${about}</p>`}${children}</div>`;

export const Problem = ({ message, children }) =>
  html`<div class="problem" role="alert"><span>${message}</span>${children}</div>`;

export const Notice = ({ children }) => html`<div class="notice" role="status">${children}</div>`;

/** Shows the state of a `useData`. Its child is a function of the data. */
export function Loaded({ from: { data, error, reload }, children: show }) {
  if (error) return html`<${LoadError} error=${error} retry=${reload} />`;
  return data === undefined ? html`<${Loading} />` : show(data);
}

/** Trying again does not bring back what is gone or forbidden, so those lead to the list that it was in. */
function LoadError({ error, retry }) {
  const [, section, rest] = currentAddress().path.split("/");
  const way =
    rest && [403, 404, 409].includes(error.status)
      ? html`<a class="button small" href="#/${section}">Back to ${section}</a>`
      : html`<button type="button" class="button small" onClick=${retry}>Try again</button>`;
  return html`<${Problem} message=${error.message}>${way}<//>`;
}

/** `[run, isBusy]`. `run` calls the async `work` unless it is already running, and reports a failure. */
export function useAction(work, report = (message) => toast(message, "bad")) {
  const [isBusy, setBusy] = useState(false);
  const isRunning = useRef(false);
  async function run() {
    if (isRunning.current) return;
    setBusy((isRunning.current = true));
    try {
      await work();
    } catch (error) {
      report(error.message);
    } finally {
      setBusy((isRunning.current = false));
    }
  }
  return [run, isBusy];
}

export function toast(message, tone = "plain") {
  const element = Object.assign(document.createElement("div"), { className: "toast", textContent: message });
  element.dataset.tone = tone;
  document.getElementById("toasts").append(element);
  setTimeout(() => element.remove(), tone === "bad" ? 8000 : 2500);
}
