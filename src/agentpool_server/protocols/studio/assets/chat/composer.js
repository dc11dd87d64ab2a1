// The message box. Files are attached with the button, by pasting or by dropping.

import { randomId } from "../lib/api.js";
import { draftFiles } from "../lib/drafts.js";
import { Form, Input, Select } from "../lib/forms.js";
import { Icon } from "../lib/icons.js";
import { html, useEffect, useRef } from "../lib/preact.js";
import { toast } from "../lib/states.js";
import { IconButton } from "../lib/widgets.js";
import { base64Of } from "./files.js";

/**
 * `key` is the idempotency key of the last attempt at sending, and `steers` the run that it was for, if any. Any edit
 * makes it another message, and resets the key.
 */
export const EMPTY_DRAFT = { text: "", files: [], agent: null, key: null, steers: null };

const isTouch = () => matchMedia("(pointer: coarse)").matches;

export const isSendKey = (event) => event.key === "Enter" && !event.shiftKey && !event.isComposing && !isTouch();

/** The draft is kept until `onSend({text, files, key, steers})` succeeds. `onStop` is given while a run is unfinished. */
export function Composer({ drafting: [draft, change, discard], agents, agent, steers, placeholder, onSend, onStop }) {
  const [box, chooser] = [useRef(null), useRef(null)];
  useEffect(() => void (isTouch() || document.activeElement.matches("input") || box.current.focus()), []);

  async function attach(chosen) {
    for (const file of [...chosen]) {
      const id = randomId();
      try {
        await draftFiles.put(id, await upload(file));
        change(({ files }) => ({ files: [...files, { id, name: file.name }], key: null }));
      } catch {
        toast(`${file.name} cannot be read.`, "bad");
      }
    }
    chooser.current.value = "";
  }

  function detach(removed) {
    change(({ files }) => ({ files: files.filter((file) => !removed.includes(file)), key: null }));
    for (const { id } of removed) draftFiles.remove(id);
  }

  async function submit() {
    const { text, files } = draft;
    if (!text.trim() && !files.length) return;
    const attempt = draft.key ? { key: draft.key, steers: draft.steers } : { key: randomId(), steers };
    change(attempt);
    await onSend({ text, files: await Promise.all(files.map(readAttachment)), ...attempt }).catch((error) => {
      throw error.status === 0 ? new Error(`${error.message} Send it again: it will not run twice.`) : error;
    });
    detach(files);
    let rest; // what was typed while it was being sent
    change((now) => ({ text: (rest = now.text.startsWith(text) ? now.text.slice(text.length) : now.text) }));
    if (!rest && !draft.agent) discard();
  }

  function onKeyDown(event) {
    if (!isSendKey(event)) return;
    event.preventDefault();
    event.target.form.requestSubmit();
  }

  const takeFiles = (event, { files }) => files.length && (event.preventDefault(), attach(files));
  const chip = (file) =>
    html`<div key=${file.id} class="chip">
      ${file.name}<${IconButton} icon="close" label="Remove ${file.name}" onClick=${() => detach([file])} />
    </div>`;
  const options = agents.map(({ name, display_name }) => [name, display_name]);
  const actions = html`<${IconButton} icon="attach" label="Attach files" onClick=${() => chooser.current.click()} />
    <${Select} aria-label="Agent" options=${agent ? options : [["", "Choose an agent"], ...options]}
      value=${agent?.name} onChange=${(name) => change({ agent: name, key: null })} />
    ${onStop && html`<${IconButton} icon="stop" label="Stop" onClick=${onStop} />`}
    <button type="submit" class="icon-button primary" aria-label="Send" title="Send"><${Icon} name="send" /></button>`;
  return html`<${Form} class="composer" onSubmit=${submit} actions=${actions}
    onDrop=${(event) => takeFiles(event, event.dataTransfer)} onDragOver=${(event) => event.preventDefault()}>
    <div class="chips">${draft.files.map(chip)}</div>
    <${Input} ref=${box} rows="1" dir="auto" aria-label="Message" placeholder=${placeholder} value=${draft.text}
      onChange=${(text) => change({ text, key: null })} onKeyDown=${onKeyDown}
      onPaste=${(event) => takeFiles(event, event.clipboardData)} />
    <input ref=${chooser} type="file" multiple hidden onChange=${(event) => attach(event.target.files)} />
  <//>`;
}

async function readAttachment({ id, name }) {
  const file = await draftFiles.get(id);
  if (!file) throw new Error(`The browser no longer has ${name}. Remove it, and attach it again.`);
  return file;
}

async function upload(file) {
  return { name: file.name, media_type: file.type || "application/octet-stream", data: await base64Of(file) };
}
