import { exportUser } from "../accounts/export.js";
import { send, url } from "../lib/api.js";
import { usePages } from "../lib/data.js";
import { Dialog } from "../lib/forms.js";
import { html, useApp, useState } from "../lib/preact.js";
import { Empty } from "../lib/states.js";
import { Button, Heading, PagedTable, Section, Time } from "../lib/widgets.js";

export function AccountPage() {
  const { user, workspace, roles } = useApp().me;
  const about = `You are ${user} in the workspace ${workspace}${roles.length ? `, as ${roles.join(" and ")}` : ""}.`;
  return html`<${Heading} title="Your data" about=${about}><${Button} onClick=${() => exportUser(user)}>Export as JSON<//><//>
    <div class="stack loose">
      <${Section} title="Memories" hint="Agents that have a memory see these in each of your sessions."><${Memories} /><//>
      <${Section} title="Connected accounts" hint="Agents' tools act as you in these services."><${ConnectedAccounts} /><//>
    </div>`;
}

function Memories() {
  const memories = usePages("/memories");
  const [forgetting, setForgetting] = useState(null);
  const columns = {
    Memory: ({ text }) => html`<p class="plain" dir="auto">${text}</p>`,
    Saved: (memory) => html`<${Time} at=${memory.created_at} />`,
    Actions: (memory) => html`<${Button} kind="small danger" onClick=${() => setForgetting(memory)}>Forget<//>`,
  };
  const forget = () => send("DELETE", url`/memories/${forgetting.id}`).finally(memories.reload);
  const about = useApp().me.can_name_end_users
    ? "Your key acts for end users, so agents keep memories for them and none for you."
    : "Ask an agent that has a memory to remember something, and it appears here.";
  const empty = html`<${Empty} title="Nothing is remembered" about=${about} />`;
  return html`<${PagedTable} pages=${memories} columns=${columns} id="id" empty=${empty} />
    ${forgetting &&
    html`<${Dialog} title="Forget this?" action="Forget" onSubmit=${forget} onClose=${() => setForgetting(null)}>
      <p class="plain" dir="auto">${forgetting.text}</p>
    <//>`}`;
}

function ConnectedAccounts() {
  const accounts = usePages("/connected-accounts");
  const [leaving, setLeaving] = useState(null);
  const columns = {
    Service: ({ server, scopes }) => html`<div class="strong path">${server}</div><div class="hint">${scopes.join(", ")}</div>`,
    Connected: (account) => html`<${Time} at=${account.connected_at} />`,
    Actions: (account) => html`<${Button} kind="small danger" onClick=${() => setLeaving(account)}>Disconnect<//>`,
  };
  const disconnect = () => send("DELETE", url`/connected-accounts/${leaving.id}`).finally(accounts.reload);
  const empty = html`<${Empty} title="No account is connected" about="When a tool needs you to sign in, the chat asks you." />`;
  return html`<${PagedTable} pages=${accounts} columns=${columns} id="id" empty=${empty} />
    ${leaving &&
    html`<${Dialog} title="Disconnect ${leaving.server}?" action="Disconnect" onSubmit=${disconnect} onClose=${() => setLeaving(null)}>
      <p>The next tool that needs this account asks you to sign in again.</p>
    <//>`}`;
}
