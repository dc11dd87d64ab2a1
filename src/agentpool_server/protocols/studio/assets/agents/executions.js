// An agent's runs: a bar for the duration of each, and a table.

import { url } from "../lib/api.js";
import { usePages } from "../lib/data.js";
import { client, cost, duration, humanize, NONE, number } from "../lib/format.js";
import { html, useApp } from "../lib/preact.js";
import { Empty } from "../lib/states.js";
import { Badge, PagedTable, Time, toneOf } from "../lib/widgets.js";
import { RunPreview } from "../runs/preview.js";

const CHARTED_RUNS = 50;
const DELIVERIES = {
  sent: "Delivered",
  pending: "Not delivered yet",
  failed: "Not delivered",
  cooldown: "Silenced by its cooldown",
};

const COLUMNS = {
  "Input and answer": (it) => html`<${RunPreview} run=${it} />${it.alerts.filter(({ state }) => state !== "ok").map(alert)}`,
  Status: (it) => html`<${Badge} status=${it.status} />`,
  Through: (it) => (it.manual ? "Trigger now" : (it.trigger ?? client(it.origin))),
  Tools: (it) => Object.keys(it.tools).join(", ") || NONE,
  Started: (it) => html`<${Time} at=${it.started_at} />`,
  Duration: (it) => duration(it.duration),
  Cost: (it) => cost(it.usage),
};

const alert = ({ state, metric, value, reason, delivery, problem }) =>
  html`<p class="meta alert">
    <span>${state === "fired" ? `Alert: ${metric} is ${number(value)}` : `The check of ${metric} failed. ${reason}`}</span>
    <${Badge} status=${delivery} label=${DELIVERIES[delivery]} />
    ${delivery !== "sent" && problem && html`<span>${problem}</span>`}
  </p>`;

export function Executions({ agent: { name } }) {
  const { me } = useApp();
  const pages = usePages(url`/agents/${name}/executions`, {}, { poll: true });
  const empty = me.isAdmin
    ? html`<${Empty} title="It has not run yet" />`
    : html`<${Empty} title="You have not run it yet" about="Other people's runs are shown only to them and to admins." />`;
  const ended = (pages.data ?? []).filter((it) => it.duration !== null).slice(0, CHARTED_RUNS);
  return html`${ended.length > 1 && html`<${Durations} runs=${ended.reverse()} />`}
    <${PagedTable} pages=${pages} columns=${COLUMNS} id="run_id" empty=${empty} />`;
}

function Durations({ runs }) {
  const longest = Math.max(...runs.map((it) => it.duration));
  const bar = ({ run_id, status, duration: seconds }) =>
    html`<a href=${url`#/runs/${run_id}`} tabindex="-1" title="${humanize(status)}, ${duration(seconds)}"
      data-tone=${toneOf(status)} style="height: ${(seconds / longest) * 100}%" />`;
  return html`<figure class="chart">
    <div class="bars" aria-hidden="true">${runs.map(bar)}</div>
    <figcaption class="hint">The duration of the last ${runs.length} runs. The longest took ${duration(longest)}.</figcaption>
  </figure>`;
}
