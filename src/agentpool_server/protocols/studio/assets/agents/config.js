import { get, url } from "../lib/api.js";
import { Code } from "../lib/code.js";
import { useData } from "../lib/data.js";
import { html, useApp } from "../lib/preact.js";
import { Empty, Loaded } from "../lib/states.js";

export function ConfigTab({ agent }) {
  const { me } = useApp();
  if (agent.status && !agent.editable) return html`<${Empty} title="This is for its creator and for admins" />`;
  if (!agent.status && !me.isAdmin)
    return html`<${Empty} title="This takes an admin" about="Sign in as one, or open the link that “agentpool serve” prints." />`;
  return html`<${Settings} agent=${agent} />`;
}

function Settings({ agent: { name, status } }) {
  const read = async () =>
    status ? withHiddenWebhooks(await get(url`/agents/${name}/definition`)) : (await get(url`/agents/${name}/config`)).config;
  const show = (config) =>
    config
      ? html`<p class="muted">As ${status ? "it is stored" : "the manifest sets it"}, with secrets hidden.</p>
          <${Code} value=${yaml(config).join("\n")} language="yaml" />`
      : html`<${Empty} title="It is defined in Python" about="The manifest says nothing of it." />`;
  return html`<${Loaded} from=${useData(read, [name])}>${show}<//>`;
}

/** The server gives a stored webhook as null, like one that is missing. */
function withHiddenWebhooks({ agent, missing }) {
  const stored = ["alert", "notify"].filter((key) => agent[key] && !missing.includes(`${key}.webhook`));
  return { ...agent, ...Object.fromEntries(stored.map((key) => [key, { ...agent[key], webhook: "[redacted]" }])) };
}

const isNested = (value) => value !== null && typeof value === "object" && Object.keys(value).length > 0;
const isBare = (text) => /^[a-z][\w .,/-]*$/i.test(text) && !/^(true|false|null|yes|no|on|off)$| $/i.test(text);
const scalar = (value) => (typeof value === "string" && isBare(value) ? value : JSON.stringify(value));

const isBlock = (value) => typeof value === "string" && /^\S.*\n/.test(value) && !/\n\n$|\r/.test(value);

/** The lines of a value. Those after the first are indented by whatever holds it. */
function yaml(value) {
  if (isBlock(value)) return [value.endsWith("\n") ? "|" : "|-", ...value.replace(/\n$/, "").split("\n")];
  if (!isNested(value)) return [scalar(value)];
  const under = (start, [first, ...rest]) => [start + first, ...rest.map((line) => `  ${line}`)];
  if (Array.isArray(value)) return value.flatMap((item) => under("- ", yaml(item)));
  return Object.entries(value).flatMap(([key, item]) =>
    isNested(item) ? under(`${scalar(key)}:`, ["", ...yaml(item)]) : under(`${scalar(key)}: `, yaml(item)),
  );
}
