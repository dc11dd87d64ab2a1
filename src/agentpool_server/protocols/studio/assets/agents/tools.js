// The catalogue's tools by category, to choose from.

import { count } from "../lib/format.js";
import { Check, ignoreEnter, Input } from "../lib/forms.js";
import { html, useState } from "../lib/preact.js";
import { Badge, Tag } from "../lib/widgets.js";

const CATEGORIES = {
  read_only: "Read only",
  write: "Write",
  external: "External",
  admin: "Admin",
  gone: "No longer in the catalogue",
};

/** `value` is the names that are chosen. One that has left the catalogue stays listed, so that it can be dropped. */
export function ToolBrowser({ catalogue, value: chosen, onChange }) {
  const [search, setSearch] = useState("");
  const [gone] = useState(() => chosen.filter((name) => !catalogue.some((tool) => tool.name === name)));
  const tools = [...catalogue, ...gone.map((name) => ({ name, category: "gone", allowed: true }))];
  const words = search.toLowerCase().split(" ");
  const found = tools.filter(({ name, description }) =>
    words.every((word) => `${name} ${description ?? ""}`.toLowerCase().includes(word)),
  );

  function row({ name, description, allowed, requires_approval, permission_level }) {
    const [isChosen, others] = [chosen.includes(name), chosen.filter((other) => other !== name)];
    return html`<${Check} key=${name} value=${isChosen} disabled=${!allowed && !isChosen}
      onChange=${(isOn) => onChange(isOn ? [...others, name] : others)}>
      <span class="meta">
        <code>${name}</code>
        ${requires_approval && html`<${Badge} status="waiting" label="Asks first" />`}
        ${!allowed && html`<${Tag}>Needs the level ${permission_level}<//>`}
      </span>
      <span class="hint">${description}</span>
    <//>`;
  }

  function group([category, title]) {
    const rows = found.filter((tool) => tool.category === category).map(row);
    return rows.length > 0 && html`<fieldset><legend class="label">${title}</legend>${rows}</fieldset>`;
  }

  return html`<div class="card stack tool-browser">
    <div class="bar">
      <${Input} type="search" placeholder="Search" aria-label="Search tools" onKeyDown=${ignoreEnter} value=${search}
        onChange=${setSearch} />
      <span class="hint">${count(chosen.length, "tool")} chosen</span>
    </div>
    <div class="stack">${Object.entries(CATEGORIES).map(group)}</div>
    ${!found.length && html`<p class="muted">${tools.length ? "No tool matches." : "The catalogue is empty."}</p>`}
  </div>`;
}
