// The pages, by their address.

import { html } from "./lib/preact.js";
import { Empty } from "./lib/states.js";
import { AgentPage } from "./pages/agent.js";
import { AgentsPage } from "./pages/agents.js";
import { ChatPage } from "./pages/chat.js";
import { EditAgentPage } from "./pages/edit-agent.js";
import { InboxPage } from "./pages/inbox.js";
import { NewAgentPage } from "./pages/new-agent.js";
import { RunPage } from "./pages/run.js";
import { RunsPage } from "./pages/runs.js";

/** The navigation's labels. A section's name is also its path and its icon. */
export const SECTIONS = { agents: "Agents", chat: "Chat", inbox: "Inbox", runs: "Runs" };

/**
 * A page's props are its pattern's named groups, and the address's `query`. It starts afresh for each `id`, unless it
 * `isFull`: such a page fills the window, and keeps its state.
 */
const ROUTES = [
  { pattern: /^\/?$|^\/agents$/, section: "agents", title: "Agents", Page: AgentsPage },
  { pattern: /^\/agents\/(?<id>[^/]+)\/edit$/, section: "agents", title: "Edit agent", Page: EditAgentPage },
  { pattern: /^\/agents\/(?<id>[^/]+)(\/(?<tab>\w+))?$/, section: "agents", title: "Agent", Page: AgentPage },
  { pattern: /^\/new$/, section: "agents", title: "New agent", Page: NewAgentPage },
  { pattern: /^\/chat(\/(?<id>[^/]+))?$/, section: "chat", title: "Chat", Page: ChatPage, isFull: true },
  { pattern: /^\/inbox(\/(?<id>[^/]+))?$/, section: "inbox", title: "Inbox", Page: InboxPage },
  { pattern: /^\/runs$/, section: "runs", title: "Runs", Page: RunsPage },
  { pattern: /^\/runs\/(?<id>[^/]+)(\/(?<tab>debug))?$/, section: "runs", title: "Run", Page: RunPage },
];

const NOT_FOUND = {
  title: "Not found",
  Page: () => html`<${Empty} title="There is no such page"><a class="button" href="#/agents">See the agents</a><//>`,
  props: {},
};

export function routeOf(path) {
  const route = ROUTES.find(({ pattern }) => pattern.test(path));
  if (!route) return NOT_FOUND;
  try {
    const groups = Object.entries(path.match(route.pattern).groups ?? {});
    return { ...route, props: Object.fromEntries(groups.map(([name, part]) => [name, part && decodeURIComponent(part)])) };
  } catch {
    return NOT_FOUND; // a broken escape
  }
}
