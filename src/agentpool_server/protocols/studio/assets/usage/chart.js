// A chart of stacked bars. Its legend gives the figures of the bar that is pointed at, or chosen with the arrow keys.

import { html, useState } from "../lib/preact.js";
import { sum } from "./report.js";

const GRID = [1, 0.75, 0.5, 0.25, 0];

/**
 * `ranges` has a `DayRange` for each bar. Each of `series` has a `label`, a `colour` and one of `values` for each bar.
 * `limit` is drawn as a line.
 */
export function Chart({ title, ranges, series, measure, limit }) {
  const [pointed, setPointed] = useState(null);
  const chosen = pointed < ranges.length ? pointed : null;
  const totals = ranges.map((_, bar) => sum(series, ({ values }) => values[bar]));
  const top = axisTop(Math.max(...totals, limit ?? 0));
  const height = (value) => `${(value / top) * 100}%`;
  const figure = (values) => measure.show(chosen === null ? sum(values, Number) : values[chosen]);
  const last = ranges.length - 1;

  function move(event) {
    const from = chosen ?? last;
    const to = { ArrowLeft: from - 1, ArrowRight: from + 1, Home: 0, End: last }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    setPointed(Math.min(Math.max(to, 0), last));
  }

  const bar = (_, index) =>
    html`<div class=${index === chosen ? "chosen" : ""} onPointerEnter=${() => setPointed(index)}>
      ${series.map(({ values, colour }) => values[index] > 0 && html`<i data-colour=${colour} style="height: ${height(values[index])}" />`)}
    </div>`;
  const slider = {
    "aria-label": title,
    "aria-valuemin": 0,
    "aria-valuemax": last,
    "aria-valuenow": chosen ?? last,
    "aria-valuetext": `${ranges[chosen ?? last].label}: ${measure.show(totals[chosen ?? last])}`,
  };
  return html`<figure class="chart">
    <div class="scale" aria-hidden="true">${GRID.map((share) => html`<span>${measure.tick(top * share)}</span>`)}</div>
    <div class="plot" role="slider" tabindex="0" ...${slider} onKeyDown=${move} onFocus=${() => setPointed(chosen ?? last)}
      onBlur=${() => setPointed(null)} onPointerLeave=${(event) => event.pointerType === "mouse" && setPointed(null)}>
      ${ranges.map(bar)}
      ${limit > 0 && html`<span class="limit" style="bottom: ${height(limit)}">Budget: ${measure.show(limit)} a day</span>`}
    </div>
    <div class="dates" aria-hidden="true">
      ${[...new Set([0, Math.floor(last / 2), last])].map((index) => html`<span>${ranges[index].label}</span>`)}
    </div>
    <figcaption>
      <div class="strong"><span>${chosen === null ? "Whole period" : ranges[chosen].label}</span><span>${figure(totals)}</span></div>
      ${series.map(
        ({ label, colour, values }) =>
          html`<div><i data-colour=${colour} /><span class="clipped" title=${label}>${label}</span><span>${figure(values)}</span></div>`,
      )}
    </figcaption>
  </figure>`;
}

/** The least height above `highest` whose quarters are round numbers. */
function axisTop(highest) {
  const quarter = (highest || 4) / 4;
  const power = 10 ** Math.floor(Math.log10(quarter));
  return 4 * power * [1, 2, 3, 5, 10].find((step) => step * power >= quarter * 0.999999);
}
