import { GraphView } from "../graph/drawing.js";
import { get, url } from "../lib/api.js";
import { useData } from "../lib/data.js";
import { duration, number, percent } from "../lib/format.js";
import { html, useApp } from "../lib/preact.js";
import { Loaded, Problem } from "../lib/states.js";
import { Badge, Facts, Section, Time } from "../lib/widgets.js";
import { Executions } from "./executions.js";
import { Triggers } from "./triggers.js";

export function OverviewTab({ agent, health, onChange }) {
  const { me } = useApp();
  const read = (part) => get(url`/agents/${agent.name}/${part}`);
  const loaded = useData(() => Promise.all(["statistics", "graph", "card"].map(read)), [agent.name]);

  function show([statistics, outline, { model, tools }]) {
    const facts = {
      [me.isAdmin ? "Runs" : "Your runs"]: number(statistics.runs),
      Success: percent(statistics.success_rate),
      "Mean time": duration(statistics.mean_duration),
      "Last run": html`<${Time} at=${statistics.last_run} />`,
      ...(model && { Model: model }),
    };
    return html`${health.status === "failing" && html`<${Problem} message="In its last run: ${health.last_error.message}" />`}
      <${Facts} of=${facts} />
      <${Section} title="Graph"><${GraphView} outline=${outline} name=${agent.name} /><//>
      ${tools.length > 0 && html`<${Section} title="Tools"><ul class="rows">${tools.map(toolRow)}</ul><//>`}
      <${Section} title="Triggers and alerts"><${Triggers} agent=${agent} onChange=${onChange} /><//>
      <${Section} title="History"><${Executions} agent=${agent} /><//>`;
  }

  return html`<${Loaded} from=${loaded}>${show}<//>`;
}

const toolRow = ({ name, description, requires_approval }) =>
  html`<li>
    <code>${name}</code>
    ${requires_approval && html`<${Badge} status="waiting" label="Asks first" />`}
    <span class="muted description">${description}</span>
  </li>`;
