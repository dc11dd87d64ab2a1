// What a user has typed or attached and not yet sent. It outlasts Back and a reload, and goes when they sign out.

import { useApp, useMemo, useState } from "./preact.js";

const PREFIX = `agentpool.draft:${location.pathname}:`;

/**
 * `[draft, change, discard]` for an object that is kept under `name`. `change` takes the fields to set, or a function
 * from the draft to those. Both still work once the component has gone.
 */
export function useDraft(name, initial) {
  const { me } = useApp();
  const key = PREFIX + JSON.stringify([me.workspace, me.user, name]);
  const held = useMemo(() => ({ draft: JSON.parse(localStorage.getItem(key)) }), [key]);
  const [, setShown] = useState();

  function change(fields) {
    const draft = held.draft ?? initial;
    setShown((held.draft = { ...draft, ...(typeof fields === "function" ? fields(draft) : fields) }));
    try {
      localStorage.setItem(key, JSON.stringify(held.draft));
    } catch {
      localStorage.removeItem(key); // the storage is full, and an older draft would mislead
    }
  }

  function discard() {
    localStorage.removeItem(key);
    setShown((held.draft = null));
  }

  return [held.draft ?? initial, change, discard];
}

/** Attachments are too large for `localStorage`, so a draft holds only their ids. */
export const draftFiles = {
  put: (id, file) => withFiles((files) => files.put(file, id)),
  get: (id) => withFiles((files) => files.get(id)),
  remove: (id) => withFiles((files) => files.delete(id)),
};

export async function discardAllDrafts() {
  for (const key of Object.keys(localStorage)) if (key.startsWith(PREFIX)) localStorage.removeItem(key);
  await resultOf(indexedDB.deleteDatabase(PREFIX));
}

async function withFiles(use) {
  const opening = indexedDB.open(PREFIX);
  opening.onupgradeneeded = () => opening.result.createObjectStore("files");
  const database = await resultOf(opening);
  try {
    return await resultOf(use(database.transaction("files", "readwrite").objectStore("files")));
  } finally {
    database.close();
  }
}

const resultOf = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
