import { configTab } from "../agents/config.js";
import { connectTab } from "../agents/connect.js";
import { debugTab } from "../agents/debug.js";
import { healthBadge } from "../agents/health.js";
import { overviewTab } from "../agents/overview.js";
import { promptsTab } from "../agents/prompts.js";
import { at, get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { words } from "../lib/format.js";
import { loaded } from "../lib/states.js";
import { heading, tabs, tag } from "../lib/widgets.js";

const TABS = { overview: overviewTab, prompts: promptsTab, debug: debugTab, connect: connectTab, config: configTab };

export async function agentPage({ me }, name, tab) {
  const [agent, health] = await Promise.all([get(at`/agents/${name}`), get(at`/agents/${name}/health`)]);
  const current = Object.hasOwn(TABS, tab) ? tab : "overview";
  const links = Object.fromEntries(Object.keys(TABS).map((key) => [words(key), at`#/agents/${name}/${key}`]));
  const body = loaded(() => TABS[current](agent, { me, health, reload: () => body.reload() }), h(".stack.loose"));
  return [
    heading(
      [agent.display_name, tag(words(agent.kind)), healthBadge(health)],
      agent.description,
      agent.status && h("a.button", { href: at`#/edit/${name}` }, "Edit"),
      h("a.button.primary", { href: at`#/chat?agent=${name}` }, "Chat"),
    ),
    tabs(links, words(current)),
    body,
  ];
}
