// The sessions of every client, the most recently used first, with a search.

import { withQuery } from "../lib/address.js";
import { url } from "../lib/api.js";
import { SearchBox } from "../lib/forms.js";
import { Icon } from "../lib/icons.js";
import { html, useApp } from "../lib/preact.js";
import { Loaded } from "../lib/states.js";
import { Button, Time } from "../lib/widgets.js";

export const titleOf = ({ title, alias }) => title?.trim() || alias || "Untitled";

/** `sessions` is a `usePages`. The `open` session is listed even if it is on none of the pages that were read. */
export function SessionList({ sessions, open, phrase, onOpen }) {
  const { me } = useApp();
  const row = (session) =>
    html`<a key=${session.id} class="session" href=${withQuery(url`#/chat/${session.id}`, { q: phrase, hit: session.hit?.message_id })}
      aria-current=${session.id === open?.id ? "page" : null} onClick=${onOpen}>
      <span class="clipped" dir="auto">${titleOf(session)}</span>
      <span class="hint clipped">
        ${session.agent && `${session.agent} · `}${session.user !== me.user && `${session.user} · `}
        <${Time} at=${session.updated_at} />
      </span>
      ${session.hit && html`<span class="hint clipped" dir="auto">${session.hit.text}</span>`}
    </a>`;

  function show(items) {
    const all = open && !phrase && !items.some(({ id }) => id === open.id) ? [open, ...items] : items;
    if (!all.length)
      return html`<p class="hint">${phrase ? "No session says that." : "Sessions from every client appear here."}</p>`;
    return html`${all.map(row)}${sessions.more && html`<${Button} kind="small" onClick=${sessions.more}>Show more<//>`}`;
  }

  return html`<aside class="sessions">
    <div class="bar">
      <${SearchBox} label="Search sessions" phrase=${phrase} />
      <a class="icon-button" href="#/chat" aria-label="New chat" title="New chat" onClick=${onOpen}><${Icon} name="plus" /></a>
    </div>
    <nav class="session-list" aria-label="Sessions"><${Loaded} from=${sessions}>${show}<//></nav>
  </aside>`;
}
