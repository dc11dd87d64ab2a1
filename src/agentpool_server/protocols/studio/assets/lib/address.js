// The page's address, which is the URL's hash: a path, and a query that holds its filters.

import { useUpdates } from "./preact.js";

export function currentAddress() {
  const [, path, search] = location.hash.match(/^#?([^?]*)\??(.*)/);
  return { path, query: Object.fromEntries(new URLSearchParams(search)) };
}

export function useAddress() {
  useUpdates(window, "hashchange");
  return currentAddress();
}

/** Empty values are left out of the query. */
export function withQuery(address, query) {
  const search = String(new URLSearchParams(Object.entries(query).filter(([, value]) => value)));
  return search ? `${address}?${search}` : address;
}

/** With `replace`, Back does not return to the present address. */
export const navigate = (address, { replace = false } = {}) => location[replace ? "replace" : "assign"](address);

export function changeQuery(changes) {
  const { path, query } = currentAddress();
  navigate(withQuery(`#${path}`, { ...query, ...changes }), { replace: true });
}
