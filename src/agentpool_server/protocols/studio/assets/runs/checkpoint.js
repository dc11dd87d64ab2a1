// The panel of one checkpoint, where its input and state can be read, edited while paused, or used for a re-run.

import { Code } from "../lib/code.js";
import { CodeField, editableText, editedValue, Form, Submit } from "../lib/forms.js";
import { isSame } from "../lib/json.js";
import { html, useApp } from "../lib/preact.js";
import { Button, Labelled } from "../lib/widgets.js";
import { Failure } from "./failure.js";

/** A class agent's or LangGraph's input is its state, and is shown once. */
function partsOf({ input, state }) {
  const hasState = Object.keys(state).length > 0;
  return { ...(!(hasState && isSame(input, state)) && { Input: input ?? "" }), ...(hasState && { State: state }) };
}

/** The request that makes a checkpoint's edited `texts` true, or null if they change nothing. Throws for a mistake. */
export function changeOf(checkpoint, texts = {}) {
  const [parts, change] = [partsOf(checkpoint), {}];
  const isEdited = (name) => name in texts && texts[name] !== editableText(parts[name]);
  if (isEdited("Input")) change.input = editedValue(texts.Input, parts.Input, "Input");
  if (isEdited("State")) {
    const edited = editedValue(texts.State, parts.State, "State");
    if (edited?.constructor !== Object) throw new Error("State: this must be a JSON object.");
    const removed = Object.keys(parts.State).find((key) => !Object.hasOwn(edited, key));
    if (removed) throw new Error(`State: ${removed} can be changed, but not removed.`);
    change.state = Object.fromEntries(Object.entries(edited).filter(([key, value]) => !isSame(value, parts.State[key])));
  }
  return Object.keys(change).length ? { path: checkpoint.path, ...change } : null;
}

/** `texts` are the edits so far, by the name of their part. */
export function CheckpointPanel({ checkpoint, name, run, texts = {}, onEdit, actions }) {
  const { me } = useApp();
  const { path, status, output } = checkpoint;
  const isPaused = status === "paused";
  const canRerun = Boolean(run.ended_at) && checkpoint.can_rerun;
  const isEditable = me.isAdmin && (isPaused || canRerun);
  const hints = { Input: "State" in texts && !("Input" in texts) && "It will follow from the new state, unless you change it too." };

  const part = ([label, value]) =>
    isEditable
      ? html`<${CodeField} label=${label} hint=${hints[label]} value=${texts[label] ?? editableText(value)}
          onChange=${(text) => onEdit({ ...texts, [label]: text })} />`
      : html`<${Labelled} label=${label}><${Code} value=${value} /><//>`;
  const controls = isPaused
    ? me.can_approve &&
      html`<${Submit}>Continue<//>
        <${Button} onClick=${() => actions.resume({ step: true })}>Step<//>
        ${isEditable && html`<${Button} onClick=${actions.save}>Save changes<//>`}`
    : canRerun &&
      html`<${Submit}>${path ? "Re-run from here" : "Re-run"}<//><span class="hint">In a fork. This run stays as it is.</span>`;
  return html`<${Form} class="card stack" onSubmit=${isPaused ? actions.resume : actions.rerun} actions=${controls}>
    <h2>${isPaused && "Paused before "}${path ? html`<code>${name}</code>` : isPaused ? "the run" : "The whole run"}</h2>
    ${Object.entries(partsOf(checkpoint)).map(part)}
    ${output !== null && html`<${Labelled} label="Output"><${Code} value=${output} /><//>`}
    <${Failure} of=${checkpoint} />
  <//>`;
}
