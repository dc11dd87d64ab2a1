// The passages that a turn's searches found. Each opens at its text.

import { html, useState } from "../lib/preact.js";

const placeOf = ({ page, section }) => (page ? `page ${page}` : section);

export function Sources({ passages }) {
  const [openKey, setOpenKey] = useState(null);
  const distinct = new Map(passages.map((it) => [JSON.stringify([it.source, it.page, it.text]), it]));
  if (!distinct.size) return null;
  const open = distinct.get(openKey);
  const chip = ([key, passage], index) =>
    html`<button key=${key} type="button" class="chip" title=${passage.source} aria-expanded=${key === openKey}
      onClick=${() => setOpenKey(key === openKey ? null : key)}>
      <span class="muted">${index + 1}</span>
      <span class="clipped">${[passage.source.split("/").at(-1), placeOf(passage)].filter(Boolean).join(", ")}</span>
    </button>`;
  return html`<div class="sources" role="group" aria-label="Sources">
    <div class="label">Sources</div>
    <div class="chips">${[...distinct].map(chip)}</div>
    ${open &&
    html`<figure class="passage">
      <figcaption class="hint">${[open.base, open.source, placeOf(open)].filter(Boolean).join(" · ")}</figcaption>
      <blockquote class="plain" dir="auto">${open.text}</blockquote>
    </figure>`}
  </div>`;
}
