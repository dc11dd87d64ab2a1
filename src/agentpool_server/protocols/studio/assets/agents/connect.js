import { get, url } from "../lib/api.js";
import { Code } from "../lib/code.js";
import { useData } from "../lib/data.js";
import { html } from "../lib/preact.js";
import { Loaded } from "../lib/states.js";
import { Labelled } from "../lib/widgets.js";

export function ConnectTab({ agent: { name } }) {
  const snippet = ({ client, text }) =>
    html`<${Labelled} label=${client}><${Code} value=${text} language=${text.startsWith("{") ? "json" : "bash"} /><//>`;
  const show = ({ items }) =>
    html`<p class="muted">
        Any of these clients reaches it, and they share their sessions.
        ${items.some(({ text }) => text.includes("AGENTPOOL_KEY")) && " AGENTPOOL_KEY stands for your key."}
      </p>
      ${items.map(snippet)}`;
  return html`<${Loaded} from=${useData(() => get(url`/agents/${name}/snippets`), [name])}>${show}<//>`;
}
