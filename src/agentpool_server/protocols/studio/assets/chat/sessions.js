// The sessions of every client, the most recently used first, with a search.

import { get, url } from "../lib/api.js";
import { debounced, h } from "../lib/dom.js";
import { icon } from "../lib/icons.js";
import { polledList } from "../lib/lists.js";
import { button, relativeTime } from "../lib/widgets.js";

const PAGE = 40;

let phrase = "";

/** An element with `refresh()`. */
export function sessionList(current, me, signal) {
  const row = ({ id, title, alias, agent, user, updated_at }) =>
    h(
      "a.session",
      { href: url`#/chat/${id}`, "aria-current": id === current && "page" },
      h("span.clipped", title ?? alias ?? "Untitled"),
      h("span.hint.clipped", agent && `${agent} · `, user !== me.user && `${user} · `, relativeTime(updated_at)),
    );

  async function read(after) {
    let page = { items: [], next: after };
    do page = await get("/sessions", { q: phrase, after: page.next, limit: PAGE });
    while (page.next && !page.items.length);
    return page;
  }

  function rows({ items, next }) {
    const more = button("Show more", async () => more.replaceWith(...rows(await read(next))), "small");
    return [...items.map(row), ...(next ? [more] : [])];
  }

  const nothing = () => h("p.hint", phrase ? "No session says that." : "Sessions from every client appear here.");
  const list = polledList(read, (page) => (page.items.length ? rows(page) : nothing()), {
    signal,
    element: h("nav.session-list", { "aria-label": "Sessions" }),
    isSuspended: () => phrase, // a search may read every message
  });

  const search = h("input", {
    type: "search",
    placeholder: "Search",
    "aria-label": "Search sessions",
    maxlength: 200,
    value: phrase,
  });
  search.addEventListener(
    "input",
    debounced(() => ((phrase = search.value.trim()), list.reload()), 200),
  );
  const start = h("a.icon-button", { href: "#/chat", "aria-label": "New chat", title: "New chat" }, icon("plus"));
  return Object.assign(h("aside.sessions", h(".bar", search, start), list), { refresh: debounced(list.reload, 300) });
}
