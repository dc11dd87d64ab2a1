// Downloads from the API. A plain link to it would lack the sign-in's header.

import { request } from "./api.js";

export async function download(name, path, query) {
  const response = await request("GET", path, { query });
  saveFile(name, await response.blob().catch(() => Promise.reject(new Error("The download was cut off. Try again."))));
}

export function saveFile(name, blob) {
  const href = URL.createObjectURL(blob);
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
