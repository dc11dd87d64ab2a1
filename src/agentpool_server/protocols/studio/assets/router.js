// Shows the page for the URL's hash. Each page gets a `signal`, which aborts when the user leaves it.

import { fill, h } from "./lib/dom.js";
import { asyncView, emptyState } from "./lib/states.js";
import { agentPage } from "./pages/agent.js";
import { agentsPage } from "./pages/agents.js";
import { chatPage } from "./pages/chat.js";
import { inboxPage } from "./pages/inbox.js";
import { newAgentPage } from "./pages/new-agent.js";
import { runPage } from "./pages/run.js";
import { runsPage } from "./pages/runs.js";

/** Each route is a path pattern, a section of the navigation, a title and a page. */
const ROUTES = [
  [/^\/?$|^\/agents$/, "agents", "Agents", agentsPage],
  [/^\/agents\/([^/]+)(?:\/(\w+))?$/, "agents", "Agent", agentPage],
  [/^\/new$/, "agents", "New agent", newAgentPage],
  [/^\/edit\/([^/]+)$/, "agents", "Edit agent", newAgentPage],
  [/^\/chat(?:\/([^/]+))?$/, "chat", "Chat", chatPage],
  [/^\/inbox$/, "inbox", "Inbox", inboxPage],
  [/^\/runs$/, "runs", "Runs", runsPage],
  [/^\/runs\/([^/]+)(?:\/(debug))?$/, "runs", "Run", runPage],
  [
    /^/,
    "",
    "Not found",
    () => emptyState("There is no such page", null, h("a.button", { href: "#/agents" }, "See the agents")),
  ],
];

export function route(main, context, signal, onPage) {
  let pageAbort;
  const show = () => {
    pageAbort?.abort();
    pageAbort = new AbortController();
    const pageSignal = AbortSignal.any([signal, pageAbort.signal]);
    const [path, search] = location.hash.slice(1).split("?");
    const [pattern, section, title, page] = ROUTES.find(([pattern]) => pattern.test(path));
    const parameters = () =>
      path
        .match(pattern)
        .slice(1)
        .map((name) => name && decodeURIComponent(name));
    const render = async () =>
      page({ ...context, signal: pageSignal, query: new URLSearchParams(search) }, ...parameters());
    fill(main, asyncView(render, h(section === "chat" ? ".page.full" : ".page.stack")));
    main.scrollTop = 0;
    main.focus({ preventScroll: true });
    onPage(section, title);
  };
  addEventListener("hashchange", show, { signal });
  show();
}
