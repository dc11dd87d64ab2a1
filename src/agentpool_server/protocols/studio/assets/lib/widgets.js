// Small components that many pages use.

import { humanize, NONE, timeAgo } from "./format.js";
import { Icon } from "./icons.js";
import { html, useState, useUpdates } from "./preact.js";
import { Loaded, toast, useAction } from "./states.js";

const TONES = {
  good: ["ok", "completed", "success", "approved", "active", "sent", "ready", "indexed"],
  bad: ["failing", "failed", "timed_out", "timeout", "rejected", "stalled"],
  wait: ["waiting", "paused", "pending"],
  busy: ["running", "queued", "in_progress", "indexing"],
};
const HEALTH_LABELS = { ok: "Healthy", failing: "Failing", unknown: "No result yet" };

const clock = new EventTarget();
setInterval(() => clock.dispatchEvent(new Event("change")), 30_000);

export const toneOf = (status) => Object.keys(TONES).find((tone) => TONES[tone].includes(status)) ?? "plain";

export const Badge = ({ status, label = humanize(status) }) =>
  html`<span class="badge" data-tone=${toneOf(status)}>${label}</span>`;

export const HealthBadge = ({ health: { status } }) =>
  html`<${Badge} status=${status} label=${HEALTH_LABELS[status]} />`;

export const Tag = ({ children }) => html`<span class="tag">${children}</span>`;

export function Time({ at }) {
  useUpdates(clock);
  return at ? html`<time datetime=${at} title=${new Date(at).toLocaleString()}>${timeAgo(at)}</time>` : NONE;
}

/** A button whose `onClick` may be slow or fail. `kind` is its further classes, such as "primary". */
export function Button({ kind = "", onClick, ...rest }) {
  const [run, isBusy] = useAction(onClick);
  return html`<button type="button" class="button ${kind}" aria-busy=${isBusy} onClick=${run} ...${rest} />`;
}

export const IconButton = ({ icon, label, ...rest }) =>
  html`<${Button} class="icon-button" aria-label=${label} title=${label} ...${rest}><${Icon} name=${icon} /><//>`;

export function CopyButton({ text, label = "Copy" }) {
  async function copy() {
    if (!navigator.clipboard) throw new Error("The browser lets pages copy only over HTTPS. Select the text instead.");
    await navigator.clipboard.writeText(text);
    toast("Copied");
  }
  return html`<${IconButton} icon="copy" label=${label} onClick=${copy} />`;
}

export const Labelled = ({ label, children }) =>
  html`<div class="labelled"><div class="label">${label}</div>${children}</div>`;

/** An object's entries as a definition list. */
export const Facts = ({ of }) =>
  html`<dl class="facts">
    ${Object.entries(of).map(([name, value]) => html`<div><dt>${name}</dt><dd>${value ?? NONE}</dd></div>`)}
  </dl>`;

export const Section = ({ title, hint, children }) =>
  html`<section class="section"><h2>${title}</h2>${hint && html`<p class="hint">${hint}</p>`}${children}</section>`;

/** The children are the page's actions. */
export const Heading = ({ title, about, children }) =>
  html`<header class="heading">
    <div><h1>${title}</h1>${about && html`<p class="muted">${about}</p>`}</div>
    <div class="actions">${children}</div>
  </header>`;

/** `links` maps each label to its address. */
export const Tabs = ({ links, current }) =>
  html`<nav class="tabs" aria-label="Sections">
    ${Object.entries(links).map(
      ([label, href]) => html`<a href=${href} aria-current=${label === current ? "page" : null}>${label}</a>`,
    )}
  </nav>`;

/** `columns` maps each title to a function that gives a row's cell. On a phone, a row becomes a card. */
export function Table({ columns, rows, id }) {
  const cells = (row) => Object.entries(columns).map(([title, cell]) => html`<td data-title=${title}>${cell(row)}</td>`);
  return html`<table class="table">
    <thead><tr>${Object.keys(columns).map((title) => html`<th scope="col">${title}</th>`)}</tr></thead>
    <tbody>${rows.map((row) => html`<tr key=${row[id]}>${cells(row)}</tr>`)}</tbody>
  </table>`;
}

export const ShowMore = ({ onClick, children = "Show more" }) =>
  html`<div class="actions"><${Button} onClick=${onClick}>${children}<//></div>`;

/** Shows a `usePages`, with its states. Its child is a function of the items. */
export function Paged({ pages, empty, children: show }) {
  const showAll = (items) => html`<div class="stack">${show(items)}${pages.more && html`<${ShowMore} onClick=${pages.more} />`}</div>`;
  return html`<${Loaded} from=${pages}>${(items) => (items.length ? showAll(items) : empty)}<//>`;
}

export const PagedTable = ({ pages, empty, ...table }) =>
  html`<${Paged} pages=${pages} empty=${empty}>${(rows) => html`<${Table} rows=${rows} ...${table} />`}<//>`;

/** Its children are rendered only while it is open. */
export function Disclosure({ summary, startsOpen = false, children, ...rest }) {
  const [isOpen, setOpen] = useState(startsOpen);
  return html`<details open=${startsOpen} onToggle=${(event) => setOpen(event.currentTarget.open)} ...${rest}>
    <summary>${summary}</summary>
    <div class="folded">${isOpen && children}</div>
  </details>`;
}
