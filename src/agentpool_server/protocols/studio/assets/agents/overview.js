import { graphView } from "../graph/drawing.js";
import { get, url } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { duration, percent } from "../lib/format.js";
import { errorNotice } from "../lib/states.js";
import { factList, relativeTime, section } from "../lib/widgets.js";
import { executions } from "./executions.js";
import { triggers } from "./triggers.js";

export async function overviewTab(agent, { health, reload }) {
  const read = (part) => get(url`/agents/${agent.name}/${part}`);
  const [statistics, outline, card, history, states] = await Promise.all([
    ...["statistics", "graph", "card", "executions"].map(read),
    read("triggers").catch((error) => (error.status === 403 ? null : Promise.reject(error))),
  ]);
  const tools = card.tools.map(({ name, description }) => h("li", h("code", name), h("span.muted", description)));
  return [
    health.status === "failing" && errorNotice(`The last run failed: ${health.last_error.message}`),
    factList({
      Runs: statistics.runs,
      Success: percent(statistics.success_rate),
      "Mean time": duration(statistics.mean_duration),
      "Last run": relativeTime(statistics.last_run),
      ...(card.model && { Model: card.model }),
    }),
    section("Graph", graphView(outline)),
    tools.length > 0 && section("Tools", h("ul.rows", tools)),
    section("Triggers", triggers(agent, states?.items, reload)),
    section("History", executions(agent, history)),
  ];
}
