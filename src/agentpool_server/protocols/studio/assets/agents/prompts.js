// An agent's prompt versions, and what people thought of its answers.

import { get, request, url } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { asText, count, NONE, percent, truncate } from "../lib/format.js";
import { pagedTable } from "../lib/lists.js";
import { emptyState } from "../lib/states.js";
import { button, code, relativeTime, section, tag } from "../lib/widgets.js";

const COLUMNS = {
  Input: (it) => [
    h("a.clipped", { href: url`#/runs/${it.run_id}` }, it.input.slice(0, 200) || "No text"),
    it.comment && h(".hint", it.comment),
    it.correction !== null && h(".hint", `Should be: ${truncate(asText(it.correction), 300)}`),
  ],
  Rating: (it) => (it.rating ? `${it.rating} of 5` : NONE),
  Version: (it) => it.prompt_version ?? NONE,
  From: (it) => it.user,
  Given: (it) => relativeTime(it.created_at),
};

export async function promptsTab({ name }) {
  const query = { agent: name };
  const [versions, totals, feedback] = await Promise.all([
    get(url`/agents/${name}/prompts`).then(({ items }) => items),
    get("/feedback/totals", query),
    get("/feedback", query),
  ]);
  const totalOf = (version) => totals.items.find((total) => total.prompt_version === version.name);
  return [
    section(
      "Versions",
      versions.length ? versions.map((it) => card(it, totalOf(it))) : h("p.muted", "It has no prompt of its own."),
    ),
    section(
      "Feedback",
      feedback.items.length
        ? [
            pagedTable(COLUMNS, feedback, "/feedback", query),
            h(
              ".actions",
              button("Export as a dataset", () => download(name)),
            ),
          ]
        : emptyState("No feedback yet", "Rate or correct an answer in a chat, and it appears here."),
    ),
  ];
}

function card(version, total) {
  const figures = [
    `${percent(version.share)} of new sessions`,
    version.model,
    total?.ratings ? `${total.mean_rating.toFixed(1)} of 5 from ${count(total.ratings, "rating")}` : "No ratings",
    total?.corrections && count(total.corrections, "correction"),
  ];
  return h(
    "article.card.stack",
    { "aria-label": `Version ${version.name}` },
    h(
      ".meta",
      h("h3", version.name),
      version.default && tag("Default"),
      figures.filter(Boolean).map((it) => h("span", it)),
    ),
    version.description && h("p", version.description),
    version.prompt && code(version.prompt),
  );
}

async function download(agent) {
  const href = URL.createObjectURL(await (await request("GET", "/feedback/export", { query: { agent } })).blob());
  h("a", { href, download: `${agent}.jsonl` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
