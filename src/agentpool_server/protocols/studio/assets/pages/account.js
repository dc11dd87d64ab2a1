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
  const empty = html`<${Empty} title="Nothing is remembered" about="Ask an agent that has a memory to remember something, and it appears here." />`;
  return html`<${PagedTable} pages=${memories} columns=${columns} id="id" empty=${empty} />
    ${forgetting &&
    html`<${Dialog} title="Forget this?" action="Forget" onSubmit=${forget} onClose=${() => setForgetting(null)}>
      <p class="plain" dir="auto">${forgetting.text}</p>
    <//>`}`;
}
