// What was allowed for the rest of a session, and can be taken back.

import { send, url } from "../lib/api.js";
import { usePages } from "../lib/data.js";
import { html } from "../lib/preact.js";
import { Empty, Loaded, toast } from "../lib/states.js";
import { Button, Time } from "../lib/widgets.js";

export function Grants() {
  const grants = usePages("/grants");

  async function revoke({ id, session_id: sessionId, tool }) {
    await send("DELETE", url`/sessions/${sessionId}/grants/${id}`).finally(grants.reload);
    toast(`${tool} asks again`);
  }

  const row = (grant) =>
    html`<li key="${grant.session_id} ${grant.id}" class="bar">
      <div>
        <p>${grant.agent} may run <code>${grant.tool}</code>${grant.rule && html` when <code>${grant.rule}</code>`}</p>
        <p class="meta">
          <a class="clipped" href=${url`#/chat/${grant.session_id}`}>${grant.session_title ?? "Session"}</a>
          <span>Session of ${grant.user}</span>
          ${grant.granted_by && html`<span>Allowed by ${grant.granted_by} <${Time} at=${grant.granted_at} /></span>`}
        </p>
      </div>
      <${Button} kind="small danger" onClick=${() => revoke(grant)}>Take back<//>
    </li>`;
  const show = (items) =>
    items.length
      ? html`<ul class="decisions">${items.map(row)}</ul>
          ${grants.more && html`<div class="actions"><${Button} onClick=${grants.more}>Show more<//></div>`}`
      : html`<${Empty} title="Nothing runs without asking" about="What someone allows for a whole session appears here." />`;
  return html`<${Loaded} from=${grants}>${show}<//>`;
}
