import { Icon } from "../lib/icons.js";
import { html, useApp } from "../lib/preact.js";
import { Heading } from "../lib/widgets.js";
import { useSections } from "../sections.js";

/** The sections that do not fit a phone's bar. */
export function MorePage() {
  const link = ({ name, label, about }) =>
    html`<a class="card" href="#/${name}">
      <${Icon} name=${name} /><span><span class="strong">${label}</span><span class="hint">${about}</span></span>
    </a>`;
  const sections = useSections(useApp().me).filter(({ isMain }) => !isMain);
  return html`<${Heading} title="More" />
    <nav class="menu stack" aria-label="More pages">${sections.map(link)}</nav>`;
}
