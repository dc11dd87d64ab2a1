import { get, getAll, url } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { duration, humanize, NONE, percent } from "../lib/format.js";
import { icon } from "../lib/icons.js";
import { emptyState } from "../lib/states.js";
import { badge, heading, healthBadge, relativeTime, table, tag } from "../lib/widgets.js";

export async function agentsPage() {
  // The names come at once, and each row's figures as they arrive.
  const rows = (await getAll("/agents")).map((agent) => ({
    ...agent,
    health: get(url`/agents/${agent.name}/health`),
    statistics: get(url`/agents/${agent.name}/statistics`),
  }));
  const columns = {
    Name: ({ name, display_name, description, status }) => [
      h("a.strong", { href: url`#/agents/${name}` }, display_name),
      status && status !== "active" && [" ", badge(status)],
      h(".hint.clipped", description),
    ],
    Kind: ({ kind }) => tag(humanize(kind)),
    Health: ({ health }) => pendingCell(health, healthBadge),
    Success: ({ statistics }) => pendingCell(statistics, (it) => percent(it.success_rate)),
    "Last run": ({ statistics }) => pendingCell(statistics, (it) => relativeTime(it.last_run)),
    "Mean time": ({ statistics }) => pendingCell(statistics, (it) => duration(it.mean_duration)),
  };
  return [
    heading(
      "Agents",
      "Every agent, team and graph in this pool.",
      h("a.button.primary", { href: "#/new" }, icon("plus"), "New agent"),
    ),
    rows.length
      ? table(columns, rows)
      : emptyState("There are no agents", "Your credential may use none of this pool's agents."),
  ];
}

function pendingCell(promise, render) {
  const cell = h("span", h("span.muted", "…"));
  promise.then(
    (value) => fill(cell, render(value)),
    (error) => fill(cell, h("span", { title: error.message }, NONE)),
  );
  return cell;
}
