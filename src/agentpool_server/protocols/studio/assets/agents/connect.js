import { get, url } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { code, labelled } from "../lib/widgets.js";

export async function connectTab({ name }) {
  const { items } = await get(url`/agents/${name}/snippets`);
  const needsKey = items.some(({ text }) => text.includes("AGENTPOOL_KEY"));
  return [
    h(
      "p.muted",
      "Any of these clients reaches it, and they share their sessions.",
      needsKey && " AGENTPOOL_KEY stands for your key.",
    ),
    items.map(({ client, text }) => labelled(client, code(text))),
  ];
}
