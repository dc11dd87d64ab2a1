// Forms and their fields. A field takes a `value`, and calls `onChange` with each new one.

import { changeQuery } from "./address.js";
import { useDebounced } from "./data.js";
import { asText, escapeInvisible } from "./format.js";
import { parse } from "./json.js";
import { html, useEffect, useLayoutEffect, useRef, useState } from "./preact.js";
import { Problem, useAction } from "./states.js";

/** Shows why the async `onSubmit` failed, above the `actions`. */
export function Form({ onSubmit, actions, children, ...rest }) {
  const [problem, setProblem] = useState(null);
  const [run, isBusy] = useAction(() => (setProblem(null), onSubmit()), setProblem);
  return html`<form class="stack" aria-busy=${isBusy} onInput=${() => setProblem(null)}
    onSubmit=${(event) => (event.preventDefault(), run())} ...${rest}>
    ${children}${problem && html`<${Problem} message=${problem} />`}
    <div class="actions">${actions}</div>
  </form>`;
}

export const Submit = ({ children }) => html`<button type="submit" class="button primary">${children}</button>`;

export const Field = ({ label, hint, children }) =>
  html`<div class="field">
    <label><span class="label">${label}</span>${children}</label>
    ${hint && html`<span class="hint">${hint}</span>`}
  </div>`;

/** An input or, with `rows`, a textarea. */
export const Input = ({ value, onChange, ...rest }) =>
  html`<${rest.rows ? "textarea" : "input"} value=${value ?? ""} onInput=${(e) => onChange(e.target.value)} ...${rest} />`;

/** `options` is a list of `[value, label]`. */
export const Select = ({ options, value, onChange, ...rest }) =>
  html`<select value=${value ?? ""} onChange=${(event) => onChange(event.target.value)} ...${rest}>
    ${options.map(([value, label]) => html`<option key=${value} value=${value}>${label}</option>`)}
  </select>`;

export const TextField = ({ label, hint, ...rest }) =>
  html`<${Field} label=${label} hint=${hint}><${Input} ...${rest} /><//>`;

export const SelectField = ({ label, hint, ...rest }) =>
  html`<${Field} label=${label} hint=${hint}><${Select} ...${rest} /><//>`;

export const Check = ({ value, onChange, children, ...rest }) =>
  html`<label class="check">
    <input type="checkbox" checked=${value} onChange=${(event) => onChange(event.target.checked)} ...${rest} />
    <span>${children}</span>
  </label>`;

/** Keeps what is typed in the address, under `name`. `phrase` is the value there. */
export function SearchBox({ label, name = "q", placeholder = "Search", phrase = "" }) {
  const [text, setText] = useState(phrase);
  const settled = useDebounced(text.trim());
  useEffect(() => void (settled === phrase || changeQuery({ [name]: settled })), [settled]);
  useEffect(() => void (settled === phrase || setText(phrase)), [phrase]);
  return html`<${Input} type="search" placeholder=${placeholder} aria-label=${label} maxlength="200" value=${text}
    onChange=${setText} />`;
}

/** For `onKeyDown` of an input in which Enter must not submit the form. */
export const ignoreEnter = (event) => event.key === "Enter" && event.preventDefault();

/** The text in which a value is edited. Anything but a string is edited as JSON. */
export const editableText = (value) => (typeof value === "string" ? value : escapeInvisible(asText(value) ?? ""));

/** The value of text that began as `editableText(original)`. Throws if that was JSON and this is not. */
export function editedValue(text, original, label) {
  try {
    return typeof original === "string" ? text : parse(text);
  } catch (error) {
    throw new Error(`${label}: this is not JSON. ${error.message}`);
  }
}

export function CodeField(props) {
  const rows = Math.min(Math.max(props.value.split("\n").length, 3), 16);
  return html`<${TextField} class="mono" rows=${rows} spellcheck=${false} ...${props} />`;
}

/** A form in a modal dialog, which is open while it is rendered. `onClose` also follows a successful `onSubmit`. */
export function Dialog({ title, action, onSubmit, onClose, children }) {
  const dialog = useRef(null);
  useLayoutEffect(() => dialog.current.showModal(), []);
  const close = () => dialog.current?.close();
  const actions = html`<button type="button" class="button" onClick=${close}>Cancel</button><${Submit}>${action}<//>`;
  return html`<dialog ref=${dialog} aria-label=${title} onClose=${onClose}>
    <${Form} onSubmit=${async () => (await onSubmit(), close())} actions=${actions}><h2>${title}</h2>${children}<//>
  </dialog>`;
}
