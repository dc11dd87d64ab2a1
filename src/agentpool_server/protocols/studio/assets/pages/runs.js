import { getAll } from "../lib/api.js";
import { useData, usePages } from "../lib/data.js";
import { filter, midnight } from "../lib/filters.js";
import { client, cost, duration, humanize, NONE, number, secondsBetween } from "../lib/format.js";
import { Field, SearchBox, SelectField, TextField } from "../lib/forms.js";
import { html } from "../lib/preact.js";
import { Empty } from "../lib/states.js";
import { Badge, Button, Heading, PagedTable, Time } from "../lib/widgets.js";
import { RunPreview } from "../runs/preview.js";

const STATUSES = ["queued", "running", "waiting", "completed", "failed", "cancelled"];
const COLUMNS = {
  "Input and answer": (run) => html`<${RunPreview} run=${run} />`,
  Agent: (run) => run.agent,
  Status: (run) => html`<${Badge} status=${run.status} />`,
  Through: (run) => client(run.origin),
  Started: (run) => html`<${Time} at=${run.started_at} />`,
  Duration: (run) => duration(secondsBetween(run.started_at, run.ended_at)),
  Tokens: ({ usage }) => (usage.requests ? number(usage.input_tokens + usage.output_tokens) : NONE),
  Cost: ({ usage }) => cost(usage),
};

export function RunsPage({ query: { q, agent, status, from, to } }) {
  const agents = useData(() => getAll("/agents"), []).data ?? [];
  const runs = usePages("/runs", { q, agent, status, since: midnight(from, 0), until: midnight(to, 1) }, { poll: !q });
  const names = new Set([...agents.map(({ name }) => name), ...(agent ? [agent] : [])]);
  const empty =
    q || agent || status || from || to
      ? html`<${Empty} title="No run matches"><a class="button" href="#/runs">Clear the filters</a><//>`
      : html`<${Empty} title="No runs yet" about="Runs from every client appear here.">
          <a class="button primary" href="#/chat">Start a chat</a>
        <//>`;
  return html`<${Heading} title="Runs" about="What has happened, the newest first.">
      <${Button} onClick=${runs.reload}>Refresh<//>
    <//>
    <div class="filters" role="search">
      <${Field} label="Search"><${SearchBox} label="Search runs" phrase=${q} /><//>
      <${SelectField} label="Agent" ...${filter("agent", agent)}
        options=${[["", "All"], ...[...names].map((name) => [name, name])]} />
      <${SelectField} label="Status" ...${filter("status", status)}
        options=${[["", "Any"], ...STATUSES.map((name) => [name, humanize(name)])]} />
      <${TextField} label="From" type="date" ...${filter("from", from)} />
      <${TextField} label="To" type="date" ...${filter("to", to)} />
    </div>
    <${PagedTable} pages=${runs} columns=${COLUMNS} id="run_id" empty=${empty} />`;
}
