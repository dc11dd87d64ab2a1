import { configTab } from "../agents/config.js";
import { connectTab } from "../agents/connect.js";
import { debugTab } from "../agents/debug.js";
import { overviewTab } from "../agents/overview.js";
import { promptsTab } from "../agents/prompts.js";
import { get, url } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { humanize } from "../lib/format.js";
import { asyncView } from "../lib/states.js";
import { heading, healthBadge, tabs, tag } from "../lib/widgets.js";

const TABS = { overview: overviewTab, prompts: promptsTab, debug: debugTab, connect: connectTab, config: configTab };

export async function agentPage({ me }, name, tab) {
  const [agent, health] = await Promise.all([get(url`/agents/${name}`), get(url`/agents/${name}/health`)]);
  const current = Object.hasOwn(TABS, tab) ? tab : "overview";
  const links = Object.fromEntries(Object.keys(TABS).map((key) => [humanize(key), url`#/agents/${name}/${key}`]));
  const body = asyncView(() => TABS[current](agent, { me, health, reload: () => body.reload() }), h(".stack.loose"));
  return [
    heading(
      [agent.display_name, tag(humanize(agent.kind)), healthBadge(health)],
      agent.description,
      agent.status && h("a.button", { href: url`#/edit/${name}` }, "Edit"),
      h("a.button.primary", { href: url`#/chat?agent=${name}` }, "Chat"),
    ),
    tabs(links, humanize(current)),
    body,
  ];
}
