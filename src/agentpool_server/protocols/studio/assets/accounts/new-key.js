// Making an API key, and showing its secret the one time that it is known.

import { getAll, post } from "../lib/api.js";
import { useData } from "../lib/data.js";
import { midnight } from "../lib/filters.js";
import { Check, Dialog, SelectField, TextField } from "../lib/forms.js";
import { html, useApp, useLayoutEffect, useRef, useState } from "../lib/preact.js";
import { Loaded } from "../lib/states.js";
import { Button, CopyButton } from "../lib/widgets.js";

const PERIODS = ["day", "week", "month"].map((period) => [period, `A ${period}`]);

/** A key can have no right that its maker lacks, so only the maker's are offered. */
export function NewKeyDialog({ user, onIssued, onClose }) {
  const { me } = useApp();
  const agents = useData(() => getAll("/agents"), []);
  const [form, setForm] = useState({ user, roles: [], agents: [], period: "month", canApprove: me.can_approve });
  const field = (name) => ({ value: form[name], onChange: (value) => setForm((form) => ({ ...form, [name]: value })) });

  async function create() {
    if (form.isLimited && !form.agents.length) throw new Error("Choose at least one agent.");
    const key = await post("/keys", {
      user: form.user.trim(),
      roles: form.roles,
      agents: form.isLimited ? form.agents : null,
      can_approve: form.canApprove,
      can_name_end_users: Boolean(form.canNameEndUsers),
      budget: form.dollars ? `${form.dollars}/${form.period}` : null,
      expires_at: midnight(form.lastDay, 1),
    });
    onIssued(key);
  }

  const showAgents = (all) => html`<${Choices} label="Agents" names=${all.map(({ name }) => name)} ...${field("agents")} />`;
  return html`<${Dialog} title="New key" action="Make the key" onSubmit=${create} onClose=${onClose}>
    <${TextField} label="User" required autocomplete="off" autocapitalize="off" ...${field("user")}
      hint="Whom the key identifies. Use an id and not an email address, since the audit log keeps it." />
    <div class="pair thirds">
      <${TextField} label="Budget in dollars" type="number" min="0" step="any" ...${field("dollars")} />
      <${SelectField} label="For" options=${PERIODS} ...${field("period")} />
      <${TextField} label="Last day" type="date" min=${new Date().toLocaleDateString("sv")} max="2999-12-31" ...${field("lastDay")} />
    </div>
    <p class="hint">Left empty, the budget and the last day are those of your own key, if it has any.</p>
    <${Choices} label="Roles" names=${[...new Set([...me.roles, "basic"])]} ...${field("roles")} />
    <p class="hint">You can give only the roles that you have, and “basic”, which keeps a key to the least risky tools.</p>
    ${me.can_approve && html`<${Check} ...${field("canApprove")}>May approve tool calls<//>`}
    ${me.can_name_end_users && html`<${Check} ...${field("canNameEndUsers")}>May name the end user of a request<//>`}
    <${Check} ...${field("isLimited")}>May use only some agents<//>
    ${form.isLimited && html`<${Loaded} from=${agents}>${showAgents}<//>`}
  <//>`;
}

function Choices({ label, names, value, onChange }) {
  const toggle = (name) => (isOn) => onChange(isOn ? [...value, name] : value.filter((other) => other !== name));
  return html`<fieldset>
    <legend class="label">${label}</legend>
    <div class="choices">${names.map((name) => html`<${Check} value=${value.includes(name)} onChange=${toggle(name)}>${name}<//>`)}</div>
  </fieldset>`;
}

/** The secret is held only by the page, and is gone once the user leaves it. */
export function IssuedKey({ issued, onDone }) {
  const field = useRef(null);
  useLayoutEffect(() => field.current.focus(), [issued]);
  return html`<section class="card stack issued" aria-label="The new key">
    <h2>The key for ${issued.user}</h2>
    <p class="muted">Copy it now. It is stored only as a hash, and cannot be shown again.</p>
    <div class="bar">
      <input ref=${field} class="mono" readonly aria-label="Secret" value=${issued.key} onFocus=${(event) => event.target.select()} />
      <${CopyButton} text=${issued.key} label="Copy the key" /><${Button} onClick=${onDone}>Done<//>
    </div>
  </section>`;
}
