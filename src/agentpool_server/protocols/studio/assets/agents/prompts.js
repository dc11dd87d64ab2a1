// An agent's prompt versions, and what people thought of its answers.

import { get, request, url } from "../lib/api.js";
import { Code } from "../lib/code.js";
import { useData, usePages } from "../lib/data.js";
import { saveFile } from "../lib/download.js";
import { asText, count, NONE, percent, truncate } from "../lib/format.js";
import { html } from "../lib/preact.js";
import { Empty, Loaded } from "../lib/states.js";
import { Button, PagedTable, Section, Tag, Time } from "../lib/widgets.js";

const EXPORTED = "A dataset has a case for each answer that was corrected, or rated 4 or 5.";

const COLUMNS = {
  Input: (it) =>
    html`<a class="clipped" href=${url`#/runs/${it.run_id}`}>${it.input.slice(0, 200) || "No text"}</a>
      ${it.comment && html`<div class="hint">${it.comment}</div>`}
      ${it.correction !== null && html`<div class="hint">Should be: ${truncate(asText(it.correction), 300)}</div>`}`,
  Rating: (it) => (it.rating ? `${it.rating} of 5` : NONE),
  Version: (it) => it.prompt_version ?? NONE,
  From: (it) => it.user,
  Given: (it) => html`<${Time} at=${it.created_at} />`,
};

export function PromptsTab({ agent: { name } }) {
  const read = () => Promise.all([get(url`/agents/${name}/prompts`), get("/feedback/totals", { agent: name })]);
  const feedback = usePages("/feedback", { agent: name });

  function showVersions([{ items: versions }, { items: totals }]) {
    const totalOf = ({ name }) => totals.find((total) => total.prompt_version === name);
    const earlier = totals
      .filter(({ prompt_version: rated }) => rated && !versions.some(({ name }) => name === rated))
      .map(({ prompt_version }) => ({ name: prompt_version }));
    const cards = [...versions, ...earlier].map((it) => html`<${Version} version=${it} total=${totalOf(it)} />`);
    return cards.length ? cards : html`<p class="muted">It has no prompt of its own.</p>`;
  }

  const empty = html`<${Empty} title="No feedback yet" about="Rate or correct an answer in a chat, and it appears here." />`;
  return html`<${Section} title="Versions"><${Loaded} from=${useData(read, [name])}>${showVersions}<//><//>
    <${Section} title="Feedback">
      <${PagedTable} pages=${feedback} columns=${COLUMNS} id="id" empty=${empty} />
      ${feedback.data?.length > 0 &&
      html`<div class="actions"><${Button} onClick=${() => exportDataset(name)}>Export as a dataset<//></div>`}
    <//>`;
}

/** A version that has been replaced has only its name. */
function Version({ version, total }) {
  const figures = [
    "share" in version ? `${percent(version.share)} of new sessions` : "No longer used",
    version.model,
    total?.ratings ? `${total.mean_rating.toFixed(1)} of 5 from ${count(total.ratings, "rating")}` : "No ratings",
    total?.corrections && count(total.corrections, "correction"),
  ];
  return html`<article class="card stack" aria-label="Version ${version.name}">
    <div class="meta">
      <h3>${version.name}</h3>
      ${version.default && html`<${Tag}>Default<//>`}${figures.filter(Boolean).map((it) => html`<span>${it}</span>`)}
    </div>
    ${version.description && html`<p>${version.description}</p>`}
    ${version.prompt && html`<${Code} value=${version.prompt} />`}
  </article>`;
}

async function exportDataset(agent) {
  const dataset = await (await request("GET", "/feedback/export", { query: { agent } })).blob();
  if (!dataset.size) throw new Error(`There is nothing to export yet. ${EXPORTED}`);
  saveFile(`${agent}.jsonl`, dataset);
}
