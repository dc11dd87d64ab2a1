import { DefinitionForm, definitionFields } from "../agents/definition.js";
import { navigate } from "../lib/address.js";
import { get, send, url } from "../lib/api.js";
import { useData } from "../lib/data.js";
import { useDraft } from "../lib/drafts.js";
import { Dialog } from "../lib/forms.js";
import { html, useState } from "../lib/preact.js";
import { Loaded, Notice, toast } from "../lib/states.js";
import { Button, Heading } from "../lib/widgets.js";

export function EditAgentPage({ id: name }) {
  const stored = useData(() => get(url`/agents/${name}/definition`), [name]);
  return html`<div class="stack narrow">
    <${Heading} title="Edit ${name}" />
    <${Loaded} from=${stored}>${(it) => html`<${Editor} stored=${it} reload=${stored.reload} />`}<//>
  </div>`;
}

/** The draft remembers the revision that it began from, so that saving it cannot undo a newer change. */
function Editor({ stored: { agent, missing, revision }, reload }) {
  const [draft, change, discard] = useDraft(`edit ${agent.name}`, { fields: definitionFields(agent), revision });
  const [isDeleting, setDeleting] = useState(false);
  const path = url`/agents/${agent.name}`;

  async function save(definition) {
    const headers = { "if-match": draft.revision };
    await send("PUT", path, definition, { headers }).catch((error) => (reload(), Promise.reject(error)));
    toast("Saved");
    navigate(`#${path}`, { replace: true });
    discard();
  }

  async function remove() {
    await send("DELETE", path);
    navigate("#/agents", { replace: true });
    discard();
  }

  return html`<${DefinitionForm} fields=${draft.fields} onChange=${(fields) => change({ fields })} onSave=${save}
      hasWebhook=${Boolean(agent.alert) && !missing.includes("alert.webhook")}>
      <${Button} onClick=${() => (navigate(`#${path}`), discard())}>Cancel<//>
      <${Button} kind="danger" onClick=${() => setDeleting(true)}>Delete<//>
    <//>
    ${draft.revision !== revision &&
    html`<${Notice}>
      <span>It has been changed or paused since you began to edit it.</span>
      <${Button} kind="small" onClick=${discard}>Drop my edits, and load it again<//>
    <//>`}
    ${isDeleting &&
    html`<${Dialog} title="Delete ${agent.name}?" action="Delete" onSubmit=${remove} onClose=${() => setDeleting(false)}>
      <p>No client will reach it any more. Its sessions stay.</p>
    <//>`}`;
}
