// A user's stored message, which can be copied and edited in place.

import { randomId } from "../lib/api.js";
import { useDraft } from "../lib/drafts.js";
import { Form, Input, Submit } from "../lib/forms.js";
import { html, useLayoutEffect, useRef } from "../lib/preact.js";
import { Button, CopyButton, IconButton } from "../lib/widgets.js";
import { isSendKey } from "./composer.js";
import { Attachment } from "./files.js";
import { Bubble, promptText } from "./parts.js";

/** `onReplace(message, text, key)` sends a new text in the message's place. Without it, there is no Edit. */
export function Prompt({ message, author, onReplace }) {
  const [draft, change, discard] = useDraft(`edit ${message.id}`, null);
  const [box, element] = [useRef(null), useRef(null)];
  const text = promptText(message.parts);
  const files = message.parts.filter(({ type }) => type === "file");
  const isEditing = Boolean(draft && onReplace);
  useLayoutEffect(() => void box.current?.focus(), [isEditing]);

  async function submit() {
    if (!draft.text.trim() && !files.length) throw new Error("Write a message, or cancel.");
    await onReplace(message, draft.text, draft.key);
    discard();
  }

  function cancel() {
    discard();
    requestAnimationFrame(() => element.current?.querySelector("[aria-label=Edit]")?.focus());
  }

  function onKeyDown(event) {
    if (event.key === "Escape") cancel();
    else if (isSendKey(event)) (event.preventDefault(), event.target.form.requestSubmit());
  }

  const write = (text) => change({ text, key: randomId() });
  const actions = html`<span class="hint">This replaces all that follows. What tools did is not undone.</span>
    <${Button} kind="small" onClick=${cancel}>Cancel<//><${Submit}>Send<//>`;
  return html`<div ref=${element} class="prompt">
    ${isEditing
      ? html`<${Form} class="composer editor" onSubmit=${submit} actions=${actions}>
          <div class="chips">${files.map((file) => html`<${Attachment} file=${file} />`)}</div>
          <${Input} ref=${box} rows="1" dir="auto" aria-label="New text" value=${draft.text} onChange=${write}
            onKeyDown=${onKeyDown} />
        <//>`
      : html`<${Bubble} message=${message} author=${author} />
          <span class="ratings">
            ${text && html`<${CopyButton} text=${text} label="Copy this text" />`}
            ${onReplace && html`<${IconButton} icon="edit" label="Edit" onClick=${() => write(text)} />`}
          </span>`}
  </div>`;
}
