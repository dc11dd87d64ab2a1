import { get } from "./api.js";
import { h } from "./dom.js";
import { button, rowsOf, table } from "./widgets.js";

/** A table of a list's `first` page, with a button for each further one. */
export function pagedTable(columns, first, path, query) {
  const element = table(columns, first.items);
  let after = first.next;
  const more = button("Show more", async () => {
    const page = await get(path, { ...query, after });
    element.tBodies[0].append(...rowsOf(columns, page.items));
    if (!(after = page.next)) more.remove();
  });
  return h(".stack", element, after && h(".actions", more));
}
