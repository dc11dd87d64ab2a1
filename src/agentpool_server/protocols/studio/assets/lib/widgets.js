// Small components that many pages use.

import { fill, h } from "./dom.js";
import { asText, humanize, NONE, timeAgo } from "./format.js";
import { icon } from "./icons.js";
import { runAction, toast } from "./states.js";

const MAX_CODE_LENGTH = 20_000;
const TONES = {
  good: ["ok", "completed", "success", "approved", "active"],
  bad: ["failing", "failed", "timed_out", "timeout", "rejected"],
  wait: ["waiting", "paused"],
  busy: ["running", "queued", "in_progress"],
};

export const toneOf = (status) => Object.keys(TONES).find((tone) => TONES[tone].includes(status)) ?? "plain";
export const badge = (status, label = humanize(status)) => h("span.badge", { "data-tone": toneOf(status) }, label);
export const tag = (text) => h("span.tag", text);

export const relativeTime = (time) =>
  time ? h("time", { datetime: time, title: new Date(time).toLocaleString() }, timeAgo(time)) : NONE;

/** A button whose work may be slow or fail. `kind` is its classes, such as "primary". */
export const button = (label, work, kind = "") =>
  h(
    kind ? `button.button.${kind}` : "button.button",
    { onclick: (event) => runAction(event.currentTarget, work) },
    label,
  );

export const iconButton = (name, label, work) =>
  h(
    "button.icon-button",
    { "aria-label": label, title: label, onclick: (e) => runAction(e.currentTarget, work) },
    icon(name),
  );

export const copyButton = (text) =>
  iconButton("copy", "Copy", async () => {
    if (!navigator.clipboard) throw new Error("The browser lets pages copy only over HTTPS. Select the text instead.");
    await navigator.clipboard.writeText(text);
    toast("Copied");
  });

/** A code block that shows text as it is, and anything else as JSON. */
export function code(value) {
  const text = asText(value) ?? "";
  const shown = h("pre", { tabindex: 0 }, text.slice(0, MAX_CODE_LENGTH));
  const rest = text.length > MAX_CODE_LENGTH && button("Show all", () => (fill(shown, text), rest.remove()), "small");
  return h(".code", shown, copyButton(text), rest);
}

export const labelled = (label, ...content) => h(".labelled", h(".label", label), content);

export const field = (label, control, hint) =>
  h(".field", h("label", h("span.label", label), control), hint && h("span.hint", hint));

/** An object's entries as a definition list. */
export const factList = (entries) =>
  h(
    "dl.facts",
    Object.entries(entries).map(([name, value]) => h("div", h("dt", name), h("dd", value ?? NONE))),
  );

export const section = (title, ...content) => h("section.section", h("h2", title), content);

export const heading = (title, about, ...actions) =>
  h("header.heading", h("div", h("h1", title), about && h("p.muted", about)), h(".actions", actions));

/** `links` maps each label to its address. */
export const tabs = (links, current) =>
  h(
    "nav.tabs",
    { "aria-label": "Sections" },
    Object.entries(links).map(([label, href]) => h("a", { href, "aria-current": label === current && "page" }, label)),
  );

/** `columns` maps each title to a function that gives a row's cell. On a phone, a row becomes a card. */
export const table = (columns, rows) =>
  h(
    "table.table",
    h(
      "thead",
      h(
        "tr",
        Object.keys(columns).map((title) => h("th", { scope: "col" }, title)),
      ),
    ),
    h("tbody", rowsOf(columns, rows)),
  );

export const rowsOf = (columns, rows) =>
  rows.map((row) =>
    h(
      "tr",
      Object.entries(columns).map(([title, cell]) => h("td", { "data-title": title }, cell(row))),
    ),
  );

/** A disclosure whose content is built each time that it opens. */
export function disclosure(spec, summary, content) {
  const body = h(".folded");
  const details = h(spec, { ontoggle: () => details.refresh() }, h("summary", summary), body);
  details.refresh = () => details.open && fill(body, content());
  return details;
}

const HEALTH_LABELS = { ok: "Healthy", failing: "Failing", unknown: "No result yet" };

export const healthBadge = ({ status }) => badge(status, HEALTH_LABELS[status]);
