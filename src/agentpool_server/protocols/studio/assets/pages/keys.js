import { KeyTable } from "../accounts/keys.js";
import { IssuedKey, NewKeyDialog } from "../accounts/new-key.js";
import { usePages } from "../lib/data.js";
import { filter } from "../lib/filters.js";
import { Field, SearchBox, SelectField } from "../lib/forms.js";
import { Icon } from "../lib/icons.js";
import { html, useState } from "../lib/preact.js";
import { Empty } from "../lib/states.js";
import { Button, Heading } from "../lib/widgets.js";

export function KeysPage({ query: { user, revoked } }) {
  const keys = usePages("/keys", { user, revoked });
  const [isMaking, setMaking] = useState(false);
  const [issued, setIssued] = useState(null);
  const empty = user
    ? html`<${Empty} title="No key matches" about="The name must be whole."><a class="button" href="#/keys">Clear the filters</a><//>`
    : html`<${Empty} title="No keys yet" about="A key lets a person or a program use this pool, with its own rights and budget." />`;
  return html`<${Heading} title="Keys" about="The API keys that were made at run time. Those in the manifest are not listed.">
      <${Button} kind="primary" onClick=${() => setMaking(true)}><${Icon} name="plus" />New key<//>
    <//>
    ${issued && !isMaking && html`<${IssuedKey} issued=${issued} onDone=${() => setIssued(null)} />`}
    <div class="filters even" role="search">
      <${Field} label="User"><${SearchBox} label="User" name="user" placeholder="Anyone" phrase=${user} /><//>
      <${SelectField} label="Revoked keys" options=${[["", "Hidden"], ["true", "Shown"]]} ...${filter("revoked", revoked)} />
    </div>
    <${KeyTable} keys=${keys} empty=${empty} />
    ${isMaking &&
    html`<${NewKeyDialog} user=${user} onIssued=${(key) => (setIssued(key), keys.reload())} onClose=${() => setMaking(false)} />`}`;
}
