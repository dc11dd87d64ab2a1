// How much of each budget its present period has used.

import { dollars, humanize, percent } from "../lib/format.js";
import { Meter } from "../lib/meter.js";
import { html, useState } from "../lib/preact.js";
import { Badge, ShowMore, Time } from "../lib/widgets.js";

const AT_FIRST = 6;
const NEARLY_SPENT = 0.8;

const shareOf = ({ spent, limit }) => (limit ? spent / limit : 1);

/** The workspace's comes first, and then those with the least left. `labelOf(scope, name)` names an owner. */
export function Budgets({ budgets, labelOf }) {
  const [shown, setShown] = useState(AT_FIRST);
  const sorted = budgets.toSorted((a, b) => (b.scope === "workspace") - (a.scope === "workspace") || shareOf(b) - shareOf(a));
  const card = (budget) => html`<${Budget} budget=${budget} label=${labelOf(budget.scope, budget.name)} />`;
  return html`<div class="cards">${sorted.slice(0, shown).map(card)}</div>
    ${shown < budgets.length && html`<${ShowMore} onClick=${() => setShown(shown * 4)}>Show more budgets<//>`}`;
}

function Budget({ budget, label }) {
  const { scope, spent, limit, period, reserved, renews_at } = budget;
  const share = shareOf(budget);
  return html`<article class="card budget" aria-label="Budget of the ${scope} ${label}">
    <div class="bar">
      <span class="muted">${humanize(scope)}</span><h3 class="clipped" title=${label}>${label}</h3>
      ${share >= 1 ? html`<${Badge} status="failed" label="Spent" />` : html`<span class="muted">${percent(share)}</span>`}
    </div>
    <${Meter} share=${share} tone=${share >= 1 ? "bad" : share >= NEARLY_SPENT ? "wait" : "good"} />
    <div class="meta">
      <span>${dollars(spent)} of ${dollars(limit)} a ${period}</span>
      ${reserved > 0 && html`<span>${dollars(reserved)} reserved</span>`}
      <span>Renews <${Time} at=${renews_at} /></span>
    </div>
  </article>`;
}
