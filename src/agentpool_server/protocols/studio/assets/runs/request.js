// All that one model request sent and received.

import { get, url } from "../lib/api.js";
import { Code } from "../lib/code.js";
import { useData } from "../lib/data.js";
import { count, humanize, number } from "../lib/format.js";
import { html, useState } from "../lib/preact.js";
import { Loaded } from "../lib/states.js";
import { Button, CopyButton, Disclosure, Labelled } from "../lib/widgets.js";

const SHOWN_ITEMS = 6;

export function ModelRequest({ runId, id }) {
  const request = useData(() => get(url`/runs/${runId}/requests/${id}`), [runId, id]);
  const show = (it) =>
    html`<p class="meta">
        ${it.prompt_version && html`<span>Prompt version ${it.prompt_version}</span>`}
        ${it.finish_reason && html`<span>Finish reason: ${it.finish_reason}</span>`}
        ${it.is_estimate && html`<span>The provider reported no usage, so this is an estimate</span>`}
      </p>
      <div class="pair">
        <section class="stack" aria-label="Sent">
          <div class="bar"><h3>Sent</h3><${CopyButton} text=${JSON.stringify(it, null, 2)} label="Copy the request as JSON" /></div>
          <${Sent} request=${it} />
        </section>
        <section class="stack" aria-label="Received">
          <h3>Received</h3>
          ${it.output.length ? it.output.map(showItem) : html`<p class="hint">Nothing arrived.</p>`}
        </section>
      </div>`;
  return html`<${Loaded} from=${request}>${show}<//>`;
}

function Sent({ request: { system_prompt: prompt, tools, settings, input } }) {
  const [isWhole, setWhole] = useState(false);
  const hidden = isWhole ? 0 : Math.max(input.length - SHOWN_ITEMS, 0);
  const showTool = ({ name, description, parameters }) =>
    html`<${Disclosure} class="tool" summary=${html`<code>${name}</code><span class="clipped muted">${description}</span>`}>
      ${description && html`<p class="plain">${description}</p>`}${parameters && html`<${Code} value=${parameters} />`}
    <//>`;
  return html`${prompt && html`<${Labelled} label="System prompt"><${Code} value=${prompt} /><//>`}
    ${tools.length > 0 && html`<${Disclosure} class="tool" summary=${count(tools.length, "tool")}>${tools.map(showTool)}<//>`}
    ${Object.keys(settings).length > 0 && html`<${Disclosure} class="tool" summary="Settings"><${Code} value=${settings} /><//>`}
    ${hidden > 0 &&
    html`<div class="actions"><${Button} kind="small" onClick=${() => setWhole(true)}>Show ${number(hidden)} earlier<//></div>`}
    ${input.slice(hidden).map(showItem)}`;
}

function showItem({ role, type, name, content }) {
  if (type === "missing")
    return html`<p class="hint">This part is not stored: middleware withheld it, or its message was deleted.</p>`;
  const labels = { reasoning: "Reasoning", tool_call: `Call of ${name}`, tool_result: `Result of ${name}`, file: `File ${name}` };
  const label = labels[type] ?? (name ? `${humanize(role)}: ${name}` : humanize(role));
  return html`<div class="item" data-role=${role}><${Labelled} label=${label}><${Code} value=${content} /><//></div>`;
}
