import { changeQuery, withQuery } from "../lib/address.js";
import { get, getAll } from "../lib/api.js";
import { useData } from "../lib/data.js";
import { download } from "../lib/download.js";
import { filter } from "../lib/filters.js";
import { count, humanize, number } from "../lib/format.js";
import { SelectField, TextField } from "../lib/forms.js";
import { Icon } from "../lib/icons.js";
import { html, useApp } from "../lib/preact.js";
import { Empty, Loaded, Notice } from "../lib/states.js";
import { Button, Facts, Heading, Section, Tabs } from "../lib/widgets.js";
import { Breakdown, readDays } from "../usage/breakdown.js";
import { Budgets } from "../usage/budgets.js";
import { DayRange, GROUPS, MEASURES, spend, sum } from "../usage/report.js";

const COUNTS = ["cost", "requests", "input_tokens", "output_tokens", "cached_tokens", "unpriced_requests", "estimated_requests"];

export function UsagePage({ query }) {
  const { me } = useApp();
  const kinds = GROUPS.filter((kind) => me.isAdmin || kind !== "user");
  const by = kinds.includes(query.by) ? query.by : "model";
  const range = DayRange.between(query.from, query.to);
  const narrowed = GROUPS.filter((kind) => query[kind]);
  const filters = { ...range.query, ...Object.fromEntries(narrowed.map((kind) => [kind, query[kind]])) };
  const days = useData(() => readDays(filters), [filters]);
  const groups = useData(() => get("/usage", { ...filters, group_by: by }), [filters, by]);
  const budgets = useData(async () => (await get("/budgets", { limit: 10_000 })).items, []);
  const showsKeys = by === "key" || Boolean(query.key || budgets.data?.some(({ scope }) => scope === "key"));
  const labelOf = useLabels(me.isAdmin && showsKeys);

  const total = days.data && Object.fromEntries(COUNTS.map((name) => [name, sum(days.data, (day) => day[name])]));
  const measureName = Object.hasOwn(MEASURES, query.show) ? query.show : total?.requests && !total.cost ? "tokens" : "spend";
  const owner = ownerOf(query, me);
  const ownBudget = budgets.data?.find(({ scope, name }) => scope === owner.scope && name === owner.name);
  const isWholeSpend = narrowed.every((kind) => kind === owner.scope);
  const dailyBudget = isWholeSpend && ownBudget?.period === "day" ? ownBudget.limit : null;

  function showReport(days) {
    if (!days.length) return html`<${NoUsage} range=${range} isNarrowed=${narrowed.length > 0} />`;
    const links = Object.fromEntries(kinds.map((kind) => [`By ${kind}`, withQuery("#/usage", { ...query, by: kind })]));
    const report = { query, filters, range, by, measureName, days, labelOf, dailyBudget };
    return html`<${Totals} total=${total} />
      <${Tabs} links=${links} current="By ${by}" />
      <${Loaded} from=${groups}>${(groups) => html`<${Breakdown} key=${by} groups=${groups} ...${report} />`}<//>`;
  }

  function showBudgets(all) {
    const shown = all.filter((it) => [it.scope, owner.scope].includes("workspace") || !me.isAdmin || it === ownBudget);
    if (shown.length) return html`<${Budgets} budgets=${shown} labelOf=${labelOf} />`;
    return html`<p class="muted">
      No budget applies. ${me.isAdmin && html`Give one to a new <a href="#/keys">key</a>, or set <code>limits.budgets</code> in the manifest.`}
    </p>`;
  }

  const chip = (kind) =>
    html`<${Button} kind="small filter" title="Remove this filter" onClick=${() => changeQuery({ [kind]: null })}>
      <span class="clipped">${humanize(kind)}: ${labelOf(kind, query[kind])}</span><${Icon} name="close" />
    <//>`;
  const exportCsv = () => download(`usage-${range.from}-${range.to}.csv`, "/usage", { ...filters, group_by: `day,${by}`, format: "csv" });
  return html`<${Heading} title="Usage" about="What ${me.isAdmin ? "this workspace's" : "your"} model requests cost. Days are in UTC.">
      <${Button} onClick=${() => Promise.all([days, groups, budgets].map((it) => it.reload()))}>Refresh<//>
      <${Button} onClick=${exportCsv}>Export as CSV<//>
    <//>
    <div class="filters even" role="search">
      <${PeriodField} range=${range} chosen=${query.period} />
      <${TextField} label="From" type="date" ...${filter("from", query.from ?? range.from)} />
      <${TextField} label="To" type="date" ...${filter("to", query.to ?? range.to)} />
      <${SelectField} label="Show" ...${filter("show", measureName)} options=${Object.keys(MEASURES).map((it) => [it, humanize(it)])} />
    </div>
    <div class="actions">${narrowed.map(chip)}</div>
    <${Loaded} from=${days}>${showReport}<//>
    <${Section} title="Budgets" hint="Each for its present period, whichever dates are chosen above.">
      <${Loaded} from=${budgets}>${showBudgets}<//>
    <//>`;
}

/** The key, user or workspace whose spending a report shows. */
function ownerOf({ key, user }, me) {
  if (key) return { scope: "key", name: key };
  return user || !me.isAdmin ? { scope: "user", name: user || me.user } : { scope: "workspace", name: me.workspace };
}

/** `labelOf(kind, name)`. An id says little, so a stored key is also named after its user. */
function useLabels(needsKeys) {
  const keys = useData(async () => (needsKeys ? getAll("/keys", { revoked: true }) : []), [needsKeys]).data ?? [];
  return (kind, name) => {
    const key = kind === "key" && keys.find(({ id }) => id === name);
    return key ? `${key.user} (…${name.slice(-6)})` : (name ?? `No ${kind}`);
  };
}

/** Two presets can be the same days, so the address says which was `chosen`. */
function PeriodField({ range, chosen }) {
  const presets = DayRange.presets();
  const matching = Object.keys(presets).filter((label) => presets[label].from === range.from && presets[label].to === range.to);
  const value = matching.includes(chosen) ? chosen : (matching[0] ?? "Custom");
  const options = [...new Set([...Object.keys(presets), value])].map((label) => [label, label]);
  const choose = (period) => changeQuery({ period, from: presets[period].from, to: null });
  return html`<${SelectField} label="Period" value=${value} options=${options} onChange=${choose} />`;
}

function Totals({ total }) {
  const facts = {
    Spend: spend(total),
    Requests: number(total.requests),
    "Input tokens": number(total.input_tokens),
    "Of those, cached": number(total.cached_tokens),
    "Output tokens": number(total.output_tokens),
  };
  const caveats = [
    total.unpriced_requests && `The spend leaves out ${count(total.unpriced_requests, "request")} whose model has no price.`,
    total.estimated_requests && `The tokens of ${count(total.estimated_requests, "request")} are estimates, since the provider reported none.`,
  ].filter(Boolean);
  return html`<${Facts} of=${facts} />${caveats.length > 0 && html`<${Notice}>${caveats.join(" ")}<//>`}`;
}

function NoUsage({ range, isNarrowed }) {
  if (range.length < 1) return html`<${Empty} title="The period ends before it begins" about="Choose other dates." />`;
  return html`<${Empty} title="No usage in this period" about="Each model request is counted here, whichever client it came from.">
    ${isNarrowed && html`<a class="button" href="#/usage">Clear the filters</a>`}
  <//>`;
}
