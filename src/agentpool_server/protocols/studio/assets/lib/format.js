// Formats numbers, times and text for display.

import { parse } from "./json.js";

const RELATIVE = new Intl.RelativeTimeFormat("en", { numeric: "auto", style: "short" });
const UNITS = { year: 31_536_000, month: 2_592_000, day: 86_400, hour: 3600, minute: 60 };
const PROTOCOLS = { rest: "REST", agui: "AG-UI", a2a: "A2A", acp: "ACP", mcp: "MCP", opencode: "OpenCode", cli: "CLI" };
const ROUNDING = { maximumSignificantDigits: 3, maximumFractionDigits: 2, roundingPriority: "morePrecision" };

export const NONE = "–";

export function timeAgo(time) {
  const seconds = (new Date(time) - Date.now()) / 1000;
  const [unit, size] = Object.entries(UNITS).find(([, size]) => Math.abs(seconds) >= size) ?? [];
  return unit ? RELATIVE.format(Math.round(seconds / size), unit) : seconds > 5 ? "in a moment" : "just now";
}

export function duration(seconds) {
  if (seconds === null || seconds === undefined) return NONE;
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  const [large, small, whole] = seconds < 3600 ? ["min", "s", seconds] : ["h", "min", seconds / 60];
  const rest = Math.floor(whole % 60);
  return `${Math.floor(whole / 60)} ${large}${rest ? ` ${rest} ${small}` : ""}`;
}

export const secondsBetween = (start, end) => (start && end ? (new Date(end) - new Date(start)) / 1000 : null);
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
export const number = (value) => value.toLocaleString("en", ROUNDING);
export const tokens = (usage) => count(usage.input_tokens + usage.output_tokens, "token");
export const client = (origin) => kindName(origin.replace(/^openai/, "OpenAI"));
export const kindName = (kind) => PROTOCOLS[kind] ?? humanize(kind);
export const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));
export const truncate = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);
export const inlineArguments = (values) =>
  Object.entries(values).map(([name, value]) => `${name}: ${JSON.stringify(value)}`).join(", ");
export const humanize = (name) => name.charAt(0).toUpperCase() + name.slice(1).replaceAll("_", " ");

/** Only all is 100%, and only none is 0%. */
export function percent(share) {
  if (share === null || share === undefined) return NONE;
  if (share > 0.99 && share < 1) return `${Math.floor(share * 1000) / 10}%`;
  return share > 0 && share < 0.01 ? "<1%" : `${Math.round(share * 100)}%`;
}

/** A small cost keeps two significant digits, so that it never looks free. */
export function dollars(cost) {
  if (cost === null || cost === undefined) return NONE;
  const digits = cost > 0 && cost < 0.1 ? { maximumSignificantDigits: 2 } : {};
  return cost.toLocaleString("en", { style: "currency", currency: "USD", ...digits });
}

/** The cost of a usage, which is unknown if a model has no price. */
export const cost = (usage) => (!usage.requests ? NONE : usage.cost === null ? "Unknown" : dollars(usage.cost));

const INVISIBLE = /(?![\t\n\r])[\p{C}\p{Zl}\p{Zp}]/gu;
const escaped = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;

/** Escape characters that are invisible or reorder text, so that they cannot mislead an approver. */
export const escapeInvisible = (text) =>
  text.replace(INVISIBLE, (character) => character.split("").map(escaped).join(""));

const TAKES_DATA = ["graph", "class", "function", "python", "custom"];

/** A JSON object goes as data to a node that runs code or templates on it. Anything else goes as it was typed. */
export function inputFor({ kind }, text) {
  try {
    return TAKES_DATA.includes(kind) && text.trimStart().startsWith("{") ? parse(text) : text;
  } catch {
    return text;
  }
}
