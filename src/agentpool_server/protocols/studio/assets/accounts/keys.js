// A table of stored API keys, in which each can be revoked.

import { withQuery } from "../lib/address.js";
import { send, url } from "../lib/api.js";
import { NONE } from "../lib/format.js";
import { Dialog } from "../lib/forms.js";
import { html, useState } from "../lib/preact.js";
import { toast } from "../lib/states.js";
import { Badge, Button, PagedTable, Time } from "../lib/widgets.js";

const statusOf = (key) => (key.revoked_at ? "revoked" : key.expires_at && new Date(key.expires_at) < Date.now() ? "expired" : "active");

const rightsOf = (key) =>
  [
    key.roles.length && `Roles: ${key.roles.join(", ")}`,
    key.agents ? `Only ${key.agents.join(", ") || "no agents"}` : "All agents",
    !key.can_approve && "May not approve",
    key.can_name_end_users && "Names end users",
  ].filter(Boolean);

/** `keys` is a `usePages`. */
export function KeyTable({ keys, empty }) {
  const [revoking, setRevoking] = useState(null);
  const columns = {
    Key: (key) =>
      html`<a class="strong" href=${url`#/users/${key.user}`}>${key.user}</a>
        <div class="hint mono">${key.id}</div>
        <div class="hint">${rightsOf(key).join(" · ")}</div>`,
    Status: (key) => html`<${Badge} status=${statusOf(key)} />`,
    Budget: ({ budget }) => (budget ? `$${budget.replace("$", "")}` : NONE),
    Made: (key) => html`<${Time} at=${key.created_at} /><div class="hint">by ${key.created_by}</div>`,
    "Last used": (key) => (key.last_used_at ? html`<${Time} at=${key.last_used_at} />` : "Never"),
    Expires: (key) => (key.expires_at ? html`<${Time} at=${key.expires_at} />` : "Never"),
    Actions: (key) =>
      html`<div class="bar">
        <a class="button small" href=${withQuery("#/usage", { key: key.id })}>Usage</a>
        ${statusOf(key) === "active" && html`<${Button} kind="small danger" onClick=${() => setRevoking(key)}>Revoke<//>`}
      </div>`,
  };

  async function revoke() {
    await send("DELETE", url`/keys/${revoking.id}`);
    toast("Revoked");
    await keys.reload();
  }

  return html`<${PagedTable} pages=${keys} columns=${columns} id="id" empty=${empty} />
    ${revoking &&
    html`<${Dialog} title="Revoke this key of ${revoking.user}?" action="Revoke" onSubmit=${revoke} onClose=${() => setRevoking(null)}>
      <p>Whatever uses <code>${revoking.id}</code> is refused from now on. This cannot be undone.</p>
    <//>`}`;
}
