import { graphOf } from "../graph/drawing.js";
import { at, get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { duration, percent } from "../lib/format.js";
import { problem } from "../lib/states.js";
import { facts, section, when } from "../lib/widgets.js";
import { executions } from "./executions.js";
import { triggers } from "./triggers.js";

export async function overviewTab(agent, { health, reload }) {
  const read = (part) => get(at`/agents/${agent.name}/${part}`);
  const [figures, outline, card, history, states] = await Promise.all([
    ...["statistics", "graph", "card", "executions"].map(read),
    read("triggers").catch((error) => (error.status === 403 ? null : Promise.reject(error))),
  ]);
  const tools = card.tools.map(({ name, description }) => h("li", h("code", name), h("span.muted", description)));
  return [
    health.status === "failing" && problem(`The last run failed: ${health.last_error.message}`),
    facts({
      Runs: figures.runs,
      Success: percent(figures.success_rate),
      "Mean time": duration(figures.mean_duration),
      "Last run": when(figures.last_run),
      ...(card.model && { Model: card.model }),
    }),
    section("Graph", graphOf(outline)),
    tools.length > 0 && section("Tools", h("ul.rows", tools)),
    section("Triggers", triggers(agent, states?.items, reload)),
    section("History", executions(agent, history)),
  ];
}
