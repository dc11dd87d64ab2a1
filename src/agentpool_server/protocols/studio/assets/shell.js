// The frame around every page: navigation, the inbox's count, and whether the daemon is there.

import { Waiting } from "./interrupts/waiting.js";
import { isSignedIn, signOut } from "./lib/api.js";
import { fill, h } from "./lib/dom.js";
import { ago } from "./lib/format.js";
import { icon } from "./lib/icons.js";
import { iconButton } from "./lib/widgets.js";
import { route } from "./router.js";
import { switchTheme } from "./theme.js";

const PLACES = { agents: "Agents", chat: "Chat", inbox: "Inbox", runs: "Runs" };

export function shell(me, signal) {
  const waiting = new Waiting(signal);
  const main = h("main", { tabindex: -1 });
  const counter = h("span.counter");
  const offline = h(".offline", { role: "alert", hidden: true }, "The daemon cannot be reached. Reconnecting…");
  const links = Object.entries(PLACES).map(([place, label]) =>
    h("a", { href: `#/${place}` }, icon(place), h("span", label), place === "inbox" && counter),
  );
  let title = "";
  const retitle = () => {
    document.title = `${counter.textContent && `(${counter.textContent}) `}${title} · Studio`;
  };

  waiting.watch(signal, () => {
    fill(counter, waiting.items?.length ? `${waiting.items.length}${waiting.hasMore ? "+" : ""}` : "");
    offline.hidden = waiting.isConnected;
    retitle();
  });
  route(main, { me, waiting }, signal, (place, name) => {
    for (const link of links) link.ariaCurrent = link.hash === `#/${place}` ? "page" : null;
    title = name;
    retitle();
  });
  setInterval(() => document.querySelectorAll("time").forEach((time) => fill(time, ago(time.dateTime))), 30_000);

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
