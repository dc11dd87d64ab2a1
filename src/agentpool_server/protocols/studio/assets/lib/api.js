// The client of the REST API, and the sign-in that it sends with each request.

import { parse } from "./json.js";

const BASE = new URL("../api/v1", document.baseURI).href;
const SIGN_IN_KEY = `agentpool.sign-in:${BASE}`;

// Read once: a page that was drawn for one user must never act as another, who has signed in from a second tab.
let signInHalf = localStorage.getItem(SIGN_IN_KEY);
const followOtherTabs = () => localStorage.getItem(SIGN_IN_KEY) === signInHalf || location.reload();
for (const event of ["storage", "pageshow"]) addEventListener(event, followOtherTabs);

/** `status` is 0 when the daemon could not be reached. */
export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  /** Whether the same request may succeed later. */
  get isTransient() {
    return this.status === 0 || this.status === 429 || this.status >= 500;
  }
}

/** A template tag that URL-encodes its values. */
export const url = (parts, ...values) => String.raw({ raw: parts }, ...values.map(encodeURIComponent));

export const get = (path, query) => json(request("GET", path, { query }));
export const post = (path, body = {}, options) => send("POST", path, body, options);
export const send = (method, path, body, options) => json(request(method, path, { body, ...options }));

/** `crypto.randomUUID` would need HTTPS. */
export const randomId = () => crypto.getRandomValues(new BigUint64Array(2)).join("");

/** Start a run, and return it at once. A repeat with the same `key` gets the same run. */
export function startRun(path, body, key) {
  const headers = { "idempotency-key": key, "x-agentpool-client": "studio" };
  return post(path, { ...body, wait: false }, { headers });
}

/** The items of all pages of a list. */
export async function getAll(path, query) {
  const items = [];
  let after;
  do {
    const page = await get(path, { ...query, limit: 500, after });
    items.push(...page.items);
    after = page.next;
  } while (after);
  return items;
}

export async function request(method, path, { query = {}, body, headers, signal } = {}) {
  const address = new URL(BASE + path);
  for (const [name, value] of Object.entries(query)) if (value || value === 0) address.searchParams.set(name, value);
  headers = { ...headers, ...signInHeader() };
  if (body) headers["content-type"] = "application/json";
  const response = await fetchOrThrow(address, { method, headers, signal, body: body && JSON.stringify(body) });
  if (response.ok) return response;
  if (response.status === 401) {
    forgetSignIn();
    dispatchEvent(new Event("signed-out"));
  }
  const problem = await response.json().catch(() => ({}));
  throw new ApiError(response.status, problem.detail ?? `The server answered ${response.status}.`);
}

export const isSignedIn = () => signInHalf !== null;
const signInHeader = () => (isSignedIn() ? { "x-agentpool-sign-in": signInHalf } : {});

function forgetSignIn() {
  if (localStorage.getItem(SIGN_IN_KEY) === signInHalf) localStorage.removeItem(SIGN_IN_KEY);
  signInHalf = null;
}

export async function signIn(credential) {
  if (!/^[\x20-\x7e]+$/.test(credential)) throw new ApiError(400, "That is not an API key or a token.");
  const response = await fetchOrThrow("sign-in", {
    method: "POST",
    headers: { authorization: `Bearer ${credential}` },
  });
  if (!response.ok) {
    const reasons = {
      400: "That credential is too long for a browser's cookie.",
      401: "That credential is wrong or has expired.",
      429: "There were too many wrong credentials. Try again in a minute.",
    };
    throw new ApiError(response.status, reasons[response.status] ?? `The server answered ${response.status}.`);
  }
  signInHalf = (await response.json()).half;
  localStorage.setItem(SIGN_IN_KEY, signInHalf);
}

export async function signOut() {
  const headers = signInHeader();
  forgetSignIn(); // this ends the sign-in, even if the daemon cannot clear the cookie
  await fetchOrThrow("sign-out", { method: "POST", headers });
}

async function fetchOrThrow(address, options) {
  try {
    return await fetch(address, options);
  } catch {
    throw unreachable();
  }
}

const unreachable = () => new ApiError(0, "The daemon cannot be reached.");

async function json(pending) {
  const response = await pending;
  return response.status === 204 ? null : parse(await response.text().catch(() => Promise.reject(unreachable())));
}
