import { healthBadge } from "../agents/health.js";
import { all, at, get } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { duration, NONE, percent, words } from "../lib/format.js";
import { icon } from "../lib/icons.js";
import { empty } from "../lib/states.js";
import { badge, heading, table, tag, when } from "../lib/widgets.js";

export async function agentsPage() {
  // The names come at once, and each row's figures as they arrive.
  const rows = (await all("/agents")).map((agent) => ({
    ...agent,
    health: get(at`/agents/${agent.name}/health`),
    figures: get(at`/agents/${agent.name}/statistics`),
  }));
  const columns = {
    Name: ({ name, display_name, description, status }) => [
      h("a.strong", { href: at`#/agents/${name}` }, display_name),
      status && status !== "active" && [" ", badge(status)],
      h(".hint.clipped", description),
    ],
    Kind: ({ kind }) => tag(words(kind)),
    Health: ({ health }) => later(health, healthBadge),
    Success: ({ figures }) => later(figures, (it) => percent(it.success_rate)),
    "Last run": ({ figures }) => later(figures, (it) => when(it.last_run)),
    "Mean time": ({ figures }) => later(figures, (it) => duration(it.mean_duration)),
  };
  return [
    heading(
      "Agents",
      "Every agent, team and graph in this pool.",
      h("a.button.primary", { href: "#/new" }, icon("plus"), "New agent"),
    ),
    rows.length
      ? table(columns, rows)
      : empty("There are no agents", "Your credential may use none of this pool's agents."),
  ];
}

function later(arriving, render) {
  const cell = h("span", h("span.muted", "…"));
  arriving.then(
    (value) => fill(cell, render(value)),
    (error) => fill(cell, h("span", { title: error.message }, NONE)),
  );
  return cell;
}
