// The sessions of every client, the most recently used first, with a search.

import { at, get } from "../lib/api.js";
import { debounced, h } from "../lib/dom.js";
import { icon } from "../lib/icons.js";
import { loaded } from "../lib/states.js";
import { button, when } from "../lib/widgets.js";

const PAGE = 40;

let phrase = "";

/** An element with `refresh()`. */
export function sessionList(current, me) {
  const row = ({ id, title, alias, agent, user, updated_at }) =>
    h(
      "a.session",
      { href: at`#/chat/${id}`, "aria-current": id === current && "page" },
      h("span.clipped", title ?? alias ?? "Untitled"),
      h("span.hint.clipped", agent && `${agent} · `, user !== me.user && `${user} · `, when(updated_at)),
    );

  async function rows(after) {
    let page = { items: [], next: after };
    do page = await get("/sessions", { q: phrase, after: page.next, limit: PAGE });
    while (page.next && !page.items.length);
    const more = button("Show more", async () => more.replaceWith(...(await rows(page.next))), "small");
    return [...page.items.map(row), ...(page.next ? [more] : [])];
  }

  const list = loaded(
    async () => {
      const found = await rows();
      return found.length
        ? found
        : h("p.hint", phrase ? "No session says that." : "Sessions from every client appear here.");
    },
    h("nav.session-list", { "aria-label": "Sessions" }),
  );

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
