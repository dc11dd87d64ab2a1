// What was allowed for the rest of a session, and can be taken back.

import { send, url } from "../lib/api.js";
import { usePages } from "../lib/data.js";
import { html } from "../lib/preact.js";
import { Empty, toast } from "../lib/states.js";
import { Button, Paged, Time } from "../lib/widgets.js";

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
  const empty = html`<${Empty} title="There are no grants" about="What someone allows for a whole session appears here." />`;
  return html`<${Paged} pages=${grants} empty=${empty}>${(items) => html`<ul class="decisions">${items.map(row)}</ul>`}<//>`;
}
