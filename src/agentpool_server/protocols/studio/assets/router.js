// Shows the page that the address names. A page gets a `signal`, which aborts when the user leaves it.

import { fill, h } from "./lib/dom.js";
import { empty, loaded } from "./lib/states.js";
import { agentPage } from "./pages/agent.js";
import { agentsPage } from "./pages/agents.js";
import { chatPage } from "./pages/chat.js";
import { inboxPage } from "./pages/inbox.js";
import { newAgentPage } from "./pages/new-agent.js";
import { runPage } from "./pages/run.js";
import { runsPage } from "./pages/runs.js";

/** The pattern of the path, the place in the navigation, the title, and the page. */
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
    () => empty("There is no such page", null, h("a.button", { href: "#/agents" }, "See the agents")),
  ],
];

export function route(main, context, signal, onPage) {
  let visit;
  const show = () => {
    visit?.abort();
    visit = new AbortController();
    const here = AbortSignal.any([signal, visit.signal]);
    const [path, search] = location.hash.slice(1).split("?");
    const [pattern, place, title, page] = ROUTES.find(([pattern]) => pattern.test(path));
    const names = () =>
      path
        .match(pattern)
        .slice(1)
        .map((name) => name && decodeURIComponent(name));
    const render = async () => page({ ...context, signal: here, query: new URLSearchParams(search) }, ...names());
    fill(main, loaded(render, h(place === "chat" ? ".page.full" : ".page.stack")));
    main.scrollTop = 0;
    main.focus({ preventScroll: true });
    onPage(place, title);
  };
  addEventListener("hashchange", show, { signal });
  show();
}
