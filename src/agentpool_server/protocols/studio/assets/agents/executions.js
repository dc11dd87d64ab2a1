// An agent's runs: a bar for the duration of each, and a table.

import { url } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { client, dollars, duration, humanize, NONE } from "../lib/format.js";
import { pagedTable } from "../lib/lists.js";
import { emptyState } from "../lib/states.js";
import { badge, relativeTime, toneOf } from "../lib/widgets.js";

const COLUMNS = {
  Input: (it) => [
    h("a.clipped", { href: url`#/runs/${it.run_id}` }, it.prompt.slice(0, 200) || "No text"),
    it.error && h(".hint.clipped", it.error.message),
  ],
  Status: (it) => [badge(it.status), it.alerts.filter(({ state }) => state !== "ok").map(alert)],
  Through: (it) => it.trigger ?? client(it.origin),
  Tools: (it) => Object.keys(it.tools).join(", ") || NONE,
  Started: (it) => relativeTime(it.started_at),
  Duration: (it) => duration(it.duration),
  Cost: (it) => dollars(it.cost),
};

const alert = ({ state, metric, value, reason }) =>
  h(
    "div",
    { title: reason },
    state === "fired" ? badge("waiting", `Alert: ${metric} is ${value}`) : badge("failed", "Check failed"),
  );

export function executions({ name }, page) {
  if (!page.items.length) return emptyState("It has not run yet");
  return [
    chart(page.items.filter((it) => it.duration !== null).reverse()),
    pagedTable(COLUMNS, page, url`/agents/${name}/executions`),
  ];
}

function chart(ended) {
  if (ended.length < 2) return null;
  const longest = Math.max(...ended.map((it) => it.duration));
  const bars = ended.map(({ run_id, status, duration: seconds }) =>
    h("a", {
      href: url`#/runs/${run_id}`,
      tabindex: -1,
      title: `${humanize(status)}, ${duration(seconds)}`,
      "data-tone": toneOf(status),
      style: { height: `${(seconds / longest) * 100}%` },
    }),
  );
  const caption = `The duration of the last ${ended.length} runs. The longest took ${duration(longest)}.`;
  return h("figure.chart", h(".bars", { "aria-hidden": "true" }, bars), h("figcaption.hint", caption));
}
