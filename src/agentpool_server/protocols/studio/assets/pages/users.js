import { exportUser } from "../accounts/export.js";
import { KeyTable } from "../accounts/keys.js";
import { navigate, withQuery } from "../lib/address.js";
import { get, send, url } from "../lib/api.js";
import { useData, usePages } from "../lib/data.js";
import { number } from "../lib/format.js";
import { Dialog, Input, Submit, TextField } from "../lib/forms.js";
import { html, useState } from "../lib/preact.js";
import { Empty, Loaded, Notice } from "../lib/states.js";
import { Button, Facts, Heading, PagedTable, Section } from "../lib/widgets.js";
import { DayRange, MEASURES, spend } from "../usage/report.js";

const FIGURES = {
  Spend: spend,
  Requests: (usage) => number(usage.requests),
  Tokens: (usage) => number(MEASURES.tokens.of(usage)),
};
const COLUMNS = { User: ({ user }) => html`<a class="strong clipped" href=${url`#/users/${user}`}>${user}</a>`, ...FIGURES };
const NO_USAGE = { requests: 0, input_tokens: 0, output_tokens: 0 };

const recentUsage = () => ({ ...DayRange.between().query, group_by: "user" });

/** The daemon keeps no list of users, so this one comes from the ledger. */
export function UsersPage() {
  const users = usePages("/usage", { ...recentUsage(), limit: 50 });
  const [name, setName] = useState("");
  const open = (event) => (event.preventDefault(), navigate(url`#/users/${name.trim()}`));
  const empty = html`<${Empty} title="No one has used a model in the last 30 days" />`;
  return html`<${Heading} title="Users" about="Those who used a model in the last 30 days. Open anyone else by name." />
    <form class="bar lookup" role="search" onSubmit=${open}>
      <${Input} aria-label="User" placeholder="A user's whole name" required pattern=".*\\S.*" value=${name} onChange=${setName} />
      <${Submit}>Open<//>
    </form>
    <div class="numeric"><${PagedTable} pages=${users} columns=${COLUMNS} id="user" empty=${empty} /></div>`;
}

export function UserPage({ id: user }) {
  const usage = useData(async () => (await get("/usage", { ...recentUsage(), user })).items[0] ?? NO_USAGE, []);
  const keys = usePages("/keys", { user, revoked: true });
  const [isErasing, setErasing] = useState(false);
  const [isErased, setErased] = useState(false);
  const showUsage = (usage) =>
    html`<${Facts} of=${Object.fromEntries(Object.entries(FIGURES).map(([title, show]) => [title, show(usage)]))} />`;
  return html`<${Heading} title=${user}>
      <a class="button" href=${withQuery("#/usage", { user })}>Usage</a>
      <a class="button" href=${withQuery("#/audit", { actor: user })}>Audit log</a>
    <//>
    <div class="stack loose">
      <${Section} title="The last 30 days"><${Loaded} from=${usage}>${showUsage}<//><//>
      <${Section} title="Keys"><${KeyTable} keys=${keys} empty=${html`<p class="muted">This user has no stored key.</p>`} /><//>
      <${Section} title="Data" hint="Sessions, messages, runs, memories and feedback. The audit log records an export and an erasure.">
        ${isErased && html`<${Notice}>The data of ${user} is erased. The ledger and the audit log keep their rows, without the user's text.<//>`}
        <div class="actions">
          <${Button} onClick=${() => exportUser(user)}>Export as JSON<//>
          <${Button} kind="danger" onClick=${() => setErasing(true)}>Erase<//>
        </div>
      <//>
    </div>
    ${isErasing && html`<${EraseDialog} user=${user} onErased=${() => (setErased(true), keys.reload())} onClose=${() => setErasing(false)} />`}`;
}

function EraseDialog({ user, onErased, onClose }) {
  const [typed, setTyped] = useState("");
  async function erase() {
    if (typed.trim() !== user.trim()) throw new Error("That is not this user's name.");
    await send("DELETE", url`/users/${user}`);
    onErased();
  }
  return html`<${Dialog} title="Erase ${user}?" action="Erase" onSubmit=${erase} onClose=${onClose}>
    <p>
      This stops their runs, revokes their stored keys, and deletes their sessions, memories, connected accounts, feedback and
      stored agents. It cannot be undone.
    </p>
    <p class="hint">On SQLite the whole file is rewritten, and other work waits meanwhile. A key in the manifest keeps working.</p>
    <${TextField} label="Type the user's name to confirm" required autocomplete="off" value=${typed} onChange=${setTyped} />
  <//>`;
}
