import { url } from "../lib/api.js";
import { asText } from "../lib/format.js";
import { html } from "../lib/preact.js";

const LENGTH = 200;

/** A table's link to a run: the start of its input, above that of its answer or error. */
export function RunPreview({ run: { run_id, prompt, output, error } }) {
  const ending = error?.message ?? (output !== null && asText(output));
  return html`<a class="clipped" href=${url`#/runs/${run_id}`}>${prompt.slice(0, LENGTH) || "No text"}</a>
    ${ending && html`<div class="hint clipped">${ending.slice(0, LENGTH)}</div>`}`;
}
