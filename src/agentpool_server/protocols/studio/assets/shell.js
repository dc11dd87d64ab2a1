// The frame around every page: navigation, the inbox's count, and the banner for an unreachable daemon.

import { OpenInterrupts } from "./interrupts/open.js";
import { isSignedIn, signOut } from "./lib/api.js";
import { fill, h } from "./lib/dom.js";
import { timeAgo } from "./lib/format.js";
import { icon } from "./lib/icons.js";
import { iconButton } from "./lib/widgets.js";
import { route } from "./router.js";
import { switchTheme } from "./theme.js";

const SECTIONS = { agents: "Agents", chat: "Chat", inbox: "Inbox", runs: "Runs" };

export function shell(me, signal) {
  const interrupts = new OpenInterrupts(signal);
  const main = h("main", { tabindex: -1 });
  const counter = h("span.counter");
  const offline = h(".offline", { role: "alert", hidden: true }, "The daemon cannot be reached. Reconnecting…");
  const links = Object.entries(SECTIONS).map(([section, label]) =>
    h("a", { href: `#/${section}` }, icon(section), h("span", label), section === "inbox" && counter),
  );
  let title = "";
  const updateTitle = () => {
    document.title = `${counter.textContent && `(${counter.textContent}) `}${title} · Studio`;
  };

  interrupts.watch(signal, () => {
    fill(counter, interrupts.items?.length ? `${interrupts.items.length}${interrupts.hasMore ? "+" : ""}` : "");
    offline.hidden = interrupts.isConnected;
    updateTitle();
  });
  route(main, { me, interrupts }, signal, (section, name) => {
    for (const link of links) link.ariaCurrent = link.hash === `#/${section}` ? "page" : null;
    title = name;
    updateTitle();
  });
  setInterval(() => document.querySelectorAll("time").forEach((time) => fill(time, timeAgo(time.dateTime))), 30_000);

  return h(
    ".shell",
    h("button.button.skip", { onclick: () => main.focus() }, "Skip to the page"),
    h(
      ".brand",
      h("img", { src: "assets/icon.svg", alt: "" }),
      h("strong", me.pool ?? "agentpool"),
      h("span", "Studio"),
    ),
    h("nav.places", { "aria-label": "Pages" }, links),
    h(
      ".account",
      h("span", { title: `Workspace ${me.workspace}` }, me.user),
      iconButton("theme", "Switch theme", switchTheme),
      isSignedIn() && iconButton("out", "Sign out", () => signOut().finally(() => location.reload())),
    ),
    h(".stage", offline, main),
  );
}
