import { get, getAll, url } from "../lib/api.js";
import { useData } from "../lib/data.js";
import { duration, kindName, NONE, percent } from "../lib/format.js";
import { Icon } from "../lib/icons.js";
import { html, useLayoutEffect, useState } from "../lib/preact.js";
import { Empty, Loaded } from "../lib/states.js";
import { Badge, Heading, HealthBadge, Table, Tag, Time } from "../lib/widgets.js";

const figure = (part, show) => (row) => html`<${Figure} promise=${row[part]} show=${show} />`;

const COLUMNS = {
  Name: ({ name, display_name, description, status }) =>
    html`<a class="strong" href=${url`#/agents/${name}`}>${display_name}</a>
      ${status && status !== "active" && html` <${Badge} status=${status} />`}
      <div class="hint clipped">${description}</div>`,
  Kind: ({ kind }) => html`<${Tag}>${kindName(kind)}<//>`,
  Health: figure("health", (health) => html`<${HealthBadge} health=${health} />`),
  Success: figure("statistics", (it) => percent(it.success_rate)),
  "Last run": figure("statistics", (it) => html`<${Time} at=${it.last_run} />`),
  "Mean time": figure("statistics", (it) => duration(it.mean_duration)),
};

/** The names come at once, and each row's figures as they arrive. */
async function readRows() {
  return (await getAll("/agents")).map((agent) => ({
    ...agent,
    health: get(url`/agents/${agent.name}/health`),
    statistics: get(url`/agents/${agent.name}/statistics`),
  }));
}

export function AgentsPage() {
  const show = (rows) =>
    rows.length
      ? html`<${Table} columns=${COLUMNS} rows=${rows} id="name" />`
      : html`<${Empty} title="There are no agents" about="Your credential may use none of this pool's agents." />`;
  return html`<${Heading} title="Agents" about="Every agent, team and graph in this pool.">
      <a class="button primary" href="#/new"><${Icon} name="plus" />New agent</a>
    <//>
    <${Loaded} from=${useData(readRows, [])}>${show}<//>`;
}

function Figure({ promise, show }) {
  const [result, setResult] = useState({});
  useLayoutEffect(() => void promise.then((data) => setResult({ data }), (error) => setResult({ error })), [promise]);
  if (result.error) return html`<span title=${result.error.message}>${NONE}</span>`;
  return result.data ? show(result.data) : html`<span class="muted">…</span>`;
}
