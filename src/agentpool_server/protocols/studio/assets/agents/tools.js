// The catalogue's tools by category, to choose from.

import { fill, h } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { badge, tag } from "../lib/widgets.js";

const CATEGORIES = { read_only: "Read only", write: "Write", external: "External", admin: "Admin" };

/** An element with `chosen()`. A chosen tool that has left the catalogue stays listed, so that it can be dropped. */
export function toolBrowser(catalogue, initial) {
  const gone = initial.filter((name) => !catalogue.some((tool) => tool.name === name));
  const entries = [...catalogue, ...gone.map((name) => ({ name, category: "gone", allowed: true }))].map((tool) => {
    const checked = initial.includes(tool.name);
    const box = h("input", { type: "checkbox", checked, disabled: !tool.allowed && !checked, onchange: show });
    const marks = [
      tool.requires_approval && badge("waiting", "Asks first"),
      !tool.allowed && tag(`Needs the level ${tool.permission_level}`),
    ];
    const row = h(
      "label.check",
      box,
      h("span", h("span.meta", h("code", tool.name), marks), h("span.hint", tool.description)),
    );
    return { ...tool, box, row };
  });
  const groups = Object.entries({ ...CATEGORIES, gone: "No longer in the catalogue" }).map(([category, title]) =>
    h(
      "fieldset",
      h("legend.label", title),
      entries.filter((tool) => tool.category === category).map(({ row }) => row),
    ),
  );
  const search = h("input", { type: "search", placeholder: "Search", "aria-label": "Search tools", oninput: show });
  search.addEventListener("keydown", (event) => event.key === "Enter" && event.preventDefault());
  const [total, nothing] = [
    h("span.hint"),
    h("p.muted", entries.length ? "No tool matches." : "The catalogue is empty."),
  ];
  const chosen = () => entries.filter(({ box }) => box.checked).map(({ name }) => name);

  function show() {
    const wanted = search.value.toLowerCase().split(" ");
    for (const { name, description, row } of entries)
      row.hidden = !wanted.every((word) => `${name} ${description ?? ""}`.toLowerCase().includes(word));
    for (const group of groups) group.hidden = !group.querySelector("label:not([hidden])");
    nothing.hidden = groups.some((group) => !group.hidden);
    fill(total, `${count(chosen().length, "tool")} chosen`);
  }

  show();
  return Object.assign(h(".card.stack.tool-browser", h(".bar", search, total), h(".stack", groups), nothing), {
    chosen,
  });
}
