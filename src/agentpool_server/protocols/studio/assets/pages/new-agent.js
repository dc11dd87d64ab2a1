// Drafts a new agent from a description. The review has an address of its own, so Back returns to the description.

import { DefinitionForm, definitionFields, localZone } from "../agents/definition.js";
import { navigate } from "../lib/address.js";
import { post, url } from "../lib/api.js";
import { useDraft } from "../lib/drafts.js";
import { Form, Submit, TextField } from "../lib/forms.js";
import { html, useEffect, useState } from "../lib/preact.js";
import { toast } from "../lib/states.js";
import { Button, Heading } from "../lib/widgets.js";

const EXAMPLE = "Monitor payment errors and alert me if the error rate exceeds 5%";
const REVIEW = "#/new?step=review";

export function NewAgentPage({ query: { step } }) {
  const [draft, change, discard] = useDraft("new agent", { description: "", fields: null });

  async function save(definition) {
    const { agent } = await post("/agents", definition);
    toast("Saved");
    navigate(url`#/agents/${agent.name}`, { replace: true });
    discard();
  }

  if (step !== "review" || !draft.fields) return html`<${Describe} draft=${draft} change=${change} />`;
  return html`<div class="stack narrow">
    <${Heading} title="Review the draft" about="Once it is saved, every client can reach it." />
    <${DefinitionForm} isNew fields=${draft.fields} onChange=${(fields) => change({ fields })} onSave=${save}>
      <a class="button" href="#/new">Back</a>
    <//>
  </div>`;
}

function Describe({ draft: { description, fields }, change }) {
  const [drafting, setDrafting] = useState(null);
  // A draft that came after the user had moved on would replace what they typed since.
  useEffect(() => () => drafting?.abort(), [drafting]);

  function review(agent) {
    drafting?.abort();
    change({ fields: definitionFields({ ...agent, status: "active" }) });
    navigate(REVIEW);
  }

  async function draftIt() {
    const controller = new AbortController();
    setDrafting(controller);
    try {
      review((await post("/agent-builder/parse", { description, timezone: localZone() }, { signal: controller.signal })).agent);
    } catch (error) {
      if (!controller.signal.aborted) throw error;
    } finally {
      setDrafting(null);
    }
  }

  const actions = html`<${Submit}>${drafting ? "Drafting…" : "Draft it"}<//>
    ${drafting && html`<${Button} onClick=${() => drafting.abort()}>Cancel<//>`}
    ${fields && html`<a class="button" href=${REVIEW}>Go on with your draft</a>`}
    <${Button} onClick=${() => review({})}>Start from nothing<//>`;
  return html`<div class="stack narrow">
    <${Heading} title="New agent" about="Say what it should do. Nothing is saved until you confirm." />
    <${Form} onSubmit=${draftIt} actions=${actions}>
      <${TextField} label="What should it do?" rows="4" required placeholder=${EXAMPLE} value=${description}
        onChange=${(description) => change({ description })} />
    <//>
  </div>`;
}
