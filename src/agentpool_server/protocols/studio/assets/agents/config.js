import { get, url } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { emptyState } from "../lib/states.js";
import { code } from "../lib/widgets.js";

export async function configTab({ name, status }, { me }) {
  if (status) return code(yaml((await get(url`/agents/${name}/definition`)).agent).join("\n"));
  if (!me.isAdmin)
    return emptyState("This takes an admin", "Sign in as one, or open the link that `agentpool serve` prints.");
  const { config } = await get(url`/agents/${name}/config`);
  if (!config) return emptyState("It is defined in Python", "The manifest says nothing of it.");
  return [h("p.muted", "As the manifest sets it, with secrets hidden."), code(yaml(config).join("\n"))];
}

const isNested = (value) => value !== null && typeof value === "object" && Object.keys(value).length > 0;
const isBare = (text) => /^[a-z][\w .,/-]*$/i.test(text) && !/^(true|false|null|yes|no|on|off)$| $/i.test(text);
const scalar = (value) => (typeof value === "string" && isBare(value) ? value : JSON.stringify(value));

function yaml(value) {
  if (!isNested(value)) return [scalar(value)];
  if (Array.isArray(value))
    return value.flatMap((item) => yaml(item).map((line, index) => (index ? "  " : "- ") + line));
  return Object.entries(value).flatMap(([key, item]) =>
    isNested(item)
      ? [`${scalar(key)}:`, ...yaml(item).map((line) => `  ${line}`)]
      : [`${scalar(key)}: ${scalar(item)}`],
  );
}
