// The pages, by their address.

import { html } from "./lib/preact.js";
import { Empty } from "./lib/states.js";
import { AccountPage } from "./pages/account.js";
import { AgentPage } from "./pages/agent.js";
import { AgentsPage } from "./pages/agents.js";
import { AuditPage } from "./pages/audit.js";
import { ChatPage } from "./pages/chat.js";
import { EditAgentPage } from "./pages/edit-agent.js";
import { InboxPage } from "./pages/inbox.js";
import { KeysPage } from "./pages/keys.js";
import { KnowledgeBasePage, KnowledgePage } from "./pages/knowledge.js";
import { MorePage } from "./pages/more.js";
import { NewAgentPage } from "./pages/new-agent.js";
import { RunPage } from "./pages/run.js";
import { RunsPage } from "./pages/runs.js";
import { UsagePage } from "./pages/usage.js";
import { UserPage, UsersPage } from "./pages/users.js";
import { sectionNamed } from "./sections.js";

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
  { pattern: /^\/usage$/, section: "usage", title: "Usage", Page: UsagePage },
  { pattern: /^\/knowledge$/, section: "knowledge", title: "Knowledge", Page: KnowledgePage },
  { pattern: /^\/knowledge\/(?<id>[^/]+)$/, section: "knowledge", title: "Knowledge base", Page: KnowledgeBasePage },
  { pattern: /^\/account$/, section: "account", title: "Your data", Page: AccountPage },
  { pattern: /^\/keys$/, section: "keys", title: "Keys", Page: KeysPage },
  { pattern: /^\/users$/, section: "users", title: "Users", Page: UsersPage },
  { pattern: /^\/users\/(?<id>[^/]+)$/, section: "users", title: "User", Page: UserPage },
  { pattern: /^\/audit$/, section: "audit", title: "Audit log", Page: AuditPage },
  { pattern: /^\/more$/, section: "more", title: "More", Page: MorePage },
];

const NOT_FOUND = {
  title: "Not found",
  Page: () => html`<${Empty} title="There is no such page"><a class="button" href="#/agents">See the agents</a><//>`,
  props: {},
};

const FOR_ADMINS = {
  title: "For admins",
  Page: () => html`<${Empty} title="This page is for admins" about="Your credential lacks the role admin." />`,
  props: {},
};

export function routeOf(path, { isAdmin }) {
  const route = ROUTES.find(({ pattern }) => pattern.test(path));
  if (!route) return NOT_FOUND;
  if (sectionNamed(route.section)?.isForAdmins && !isAdmin) return FOR_ADMINS;
  try {
    const groups = Object.entries(path.match(route.pattern).groups ?? {});
    return { ...route, props: Object.fromEntries(groups.map(([name, part]) => [name, part && decodeURIComponent(part)])) };
  } catch {
    return NOT_FOUND; // a broken escape
  }
}
