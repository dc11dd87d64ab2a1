// Usage by one kind of group: a chart of the largest over time, and a table of all.

import { withQuery } from "../lib/address.js";
import { get } from "../lib/api.js";
import { useData } from "../lib/data.js";
import { humanize, number, percent } from "../lib/format.js";
import { html, useState } from "../lib/preact.js";
import { Loaded } from "../lib/states.js";
import { ShowMore, Table } from "../lib/widgets.js";
import { Chart } from "./chart.js";
import { MEASURES, spend, sum } from "./report.js";

const COLOURS = 5;
const ROWS_AT_FIRST = 20;

export const readDays = async (filters) => (await get("/usage", { ...filters, group_by: "day", limit: 10_000 })).items;

/** `days` are the totals that `filters` select, and `groups` is the page of the same totals `by` a group. */
export function Breakdown({ query, filters, range, by, measureName, days, groups, labelOf, dailyBudget }) {
  const [shown, setShown] = useState(ROWS_AT_FIRST);
  const measure = MEASURES[measureName];
  const rows = groups.items.toSorted((a, b) => measure.of(b) - measure.of(a));
  const total = sum(days, measure.of);
  const largest = rows.filter((row) => row[by] && measure.of(row) > 0).slice(0, COLOURS).map((row) => row[by]);
  // Asking for each of the largest keeps the answers small, however many users there are.
  const readLargest = () => Promise.all(largest.map((name) => (rows.length > 1 ? readDays({ ...filters, [by]: name }) : days)));
  const daysOfLargest = useData(readLargest, [filters, by, largest, total]);

  function showChart(daysOfEach) {
    const ranges = range.split();
    const valuesOf = (days) => ranges.map((bar) => sum(days.filter(({ day }) => bar.includes(day)), measure.of));
    const series = largest.map((name, colour) => ({ label: labelOf(by, name), colour, values: valuesOf(daysOfEach[colour]) }));
    const others = rows.filter((row) => !largest.includes(row[by]) && measure.of(row) > 0);
    if (others.length) {
      const values = valuesOf(days).map((all, bar) => Math.max(all - sum(series, ({ values }) => values[bar]), 0));
      // The ledger counts billionths of a dollar, so anything smaller is an error of rounding.
      const label = others.length > 1 ? "Others" : labelOf(by, others[0][by]);
      series.push({ label, colour: "rest", values: values.map((value) => Number(value.toFixed(9))) });
    }
    const limit = measureName === "spend" && ranges[0].length === 1 ? dailyBudget : null;
    const title = `${humanize(measureName)} over time`;
    return html`<${Chart} title=${title} ranges=${ranges} series=${series} measure=${measure} limit=${limit} />`;
  }

  const nameCell = ({ [by]: name }) =>
    name
      ? html`<a class="strong clipped" href=${withQuery("#/usage", { ...query, [by]: name, by: by === "model" ? "agent" : "model" })}
          title=${name}>${labelOf(by, name)}</a>`
      : html`<span class="muted">${labelOf(by, name)}</span>`;
  const columns = {
    [humanize(by)]: nameCell,
    Spend: spend,
    [`Share of ${measureName}`]: (row) => percent(total ? Math.min(measure.of(row) / total, 1) : null),
    Requests: (row) => number(row.requests),
    "Input tokens": (row) => number(row.input_tokens),
    Cached: (row) => number(row.cached_tokens),
    "Output tokens": (row) => number(row.output_tokens),
  };
  return html`<div class="chart-frame"><${Loaded} from=${daysOfLargest}>${showChart}<//></div>
    <div class="numeric"><${Table} columns=${columns} rows=${rows.slice(0, shown)} id=${by} /></div>
    ${shown < rows.length
      ? html`<${ShowMore} onClick=${() => setShown(shown * 4)} />`
      : groups.next && html`<p class="hint">These are the ${number(rows.length)} with the highest spend. The export has all.</p>`}`;
}
