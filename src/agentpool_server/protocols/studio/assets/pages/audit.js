import { withQuery } from "../lib/address.js";
import { Code } from "../lib/code.js";
import { usePages } from "../lib/data.js";
import { download } from "../lib/download.js";
import { filter, midnight } from "../lib/filters.js";
import { asText, escapeInvisible, NONE } from "../lib/format.js";
import { Field, SearchBox, SelectField, TextField } from "../lib/forms.js";
import { html } from "../lib/preact.js";
import { Empty } from "../lib/states.js";
import { Button, Disclosure, Heading, PagedTable } from "../lib/widgets.js";

/** The first words of actions. An entry's link narrows the list to its whole action. */
const KINDS = ["approval", "tool", "grant", "key", "agent", "manifest", "session", "feedback", "account", "user"];
const TIME = new Intl.DateTimeFormat("en", { dateStyle: "medium", timeStyle: "medium", hourCycle: "h23" });

export function AuditPage({ query }) {
  const { action, actor, user, target, from, to } = query;
  const filters = { action, actor, user, target, since: midnight(from, 0), until: midnight(to, 1) };
  const entries = usePages("/audit", filters);
  const narrowTo = (name, { [name]: value }, kind = "") =>
    value && html`<a class="clipped ${kind}" href=${withQuery("#/audit", { ...query, [name]: value })} title=${value}>${escapeInvisible(value)}</a>`;
  const columns = {
    "Action and target": (entry) =>
      html`${narrowTo("action", entry, "strong")}${narrowTo("target", entry, "hint")}
        ${Object.keys(entry.details).length > 0 &&
        html`<${Disclosure} class="details" summary="Details"><${Code} value=${escapeInvisible(asText(entry.details))} language="json" /><//>`}`,
    Actor: (entry) =>
      html`${narrowTo("actor", entry) ?? "The daemon"}
        ${entry.key_id && html`<span class="hint clipped" title=${entry.key_id}>${entry.key_id}</span>`}`,
    Owner: (entry) => narrowTo("user", entry) ?? NONE,
    Time: ({ at }) => html`<time datetime=${at} title=${at}>${TIME.format(new Date(at))}</time>`,
  };
  const actions = [["", "Any"], ...KINDS.map((kind) => [kind, `${kind}.*`])];
  if (action && !KINDS.includes(action)) actions.push([action, action]);
  const box = (label, name) =>
    html`<${Field} label=${label}><${SearchBox} label=${label} name=${name} placeholder="Any" phrase=${query[name]} /><//>`;
  const empty = Object.values(filters).some(Boolean)
    ? html`<${Empty} title="No entry matches" about="Names and ids must be whole."><a class="button" href="#/audit">Clear the filters</a><//>`
    : html`<${Empty} title="Nothing has been recorded yet" about="Approvals, keys, deletions and admins' reads appear here." />`;
  return html`<${Heading} title="Audit log" about="Who did what in this workspace, the newest first.">
      <${Button} onClick=${entries.reload}>Refresh<//>
      <${Button} onClick=${() => download("audit.csv", "/audit", { ...filters, format: "csv" })}>Export as CSV<//>
    <//>
    <div class="filters even" role="search">
      <${SelectField} label="Action" options=${actions} ...${filter("action", action)} />
      ${box("Actor", "actor")}${box("Owner", "user")}${box("Target", "target")}
      <${TextField} label="From" type="date" ...${filter("from", from)} />
      <${TextField} label="To" type="date" ...${filter("to", to)} />
    </div>
    <div class="log"><${PagedTable} key=${JSON.stringify(entries.data?.[0])} pages=${entries} columns=${columns} empty=${empty} /></div>`;
}
