// The user's own feedback on a run.

import { asText } from "../lib/format.js";
import { CodeField, Dialog, editableText, editedValue, TextField } from "../lib/forms.js";
import { html, useState } from "../lib/preact.js";
import { toast } from "../lib/states.js";
import { IconButton, Labelled } from "../lib/widgets.js";

export function Ratings({ run, conversation }) {
  const [isCorrecting, setCorrecting] = useState(false);
  const feedback = conversation.feedback.get(run.run_id) ?? {};
  const save = (changes) => conversation.rate(run.run_id, changes);
  const rate = (rating) => () => save({ rating: feedback.rating === rating ? null : rating });
  return html`<${IconButton} icon="good" label="Good answer" aria-pressed=${feedback.rating >= 4} onClick=${rate(5)} />
    <${IconButton} icon="bad" label="Bad answer" aria-pressed=${(feedback.rating ?? 3) <= 2} onClick=${rate(1)} />
    <${IconButton} icon="edit" label="Correct the answer" onClick=${() => setCorrecting(true)} />
    ${isCorrecting &&
    html`<${CorrectionDialog} original=${feedback.correction ?? run.output ?? ""} feedback=${feedback} onSave=${save}
      onClose=${() => setCorrecting(false)} />`}`;
}

function CorrectionDialog({ original, feedback, onSave, onClose }) {
  const [answer, setAnswer] = useState(editableText(original));
  const [comment, setComment] = useState(feedback.comment ?? "");

  async function save() {
    const isChanged = answer !== editableText(original);
    const correction = isChanged && { correction: answer.trim() ? editedValue(answer, original, "The answer") : null };
    await onSave({ comment: comment.trim() || null, ...correction });
    toast("Saved");
  }

  return html`<${Dialog} title="Correct the answer" action="Save" onSubmit=${save} onClose=${onClose}>
    <${CodeField} label="The right answer" value=${answer} onChange=${setAnswer} />
    <${TextField} label="Comment" value=${comment} onChange=${setComment} />
  <//>`;
}

export function Correction({ feedback: { correction = null, comment = null } = {} }) {
  const show = (label, text) => html`<${Labelled} label=${label}><p class="plain" dir="auto">${text}</p><//>`;
  if (correction === null && comment === null) return null;
  return html`<div class="correction stack">
    ${correction !== null && show("Your correction", asText(correction))}${comment && show("Your comment", comment)}
  </div>`;
}
