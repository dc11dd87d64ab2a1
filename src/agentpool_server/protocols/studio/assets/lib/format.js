// Formats numbers, times and text for display.

import { parse } from "./json.js";

const RELATIVE = new Intl.RelativeTimeFormat("en", { numeric: "auto", style: "short" });
const UNITS = { year: 31_536_000, month: 2_592_000, day: 86_400, hour: 3600, minute: 60 };
const ORIGINS = { rest: "REST", agui: "AG-UI", a2a: "A2A", acp: "ACP", mcp: "MCP", opencode: "OpenCode", cli: "CLI" };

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
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ${Math.floor(seconds % 60)} s`;
  return `${Math.floor(seconds / 3600)} h ${Math.floor((seconds % 3600) / 60)} min`;
}

export const secondsBetween = (start, end) => (start && end ? (new Date(end) - new Date(start)) / 1000 : null);
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
export const percent = (share) => (share === null || share === undefined ? NONE : `${Math.round(share * 100)}%`);
export const dollars = (cost) => (cost === null || cost === undefined ? NONE : `$${cost.toFixed(cost < 1 ? 4 : 2)}`);
export const tokens = (usage) => count(usage.input_tokens + usage.output_tokens, "token");
export const client = (origin) => ORIGINS[origin] ?? origin.replace(/^openai/, "OpenAI").replaceAll("_", " ");
export const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));
export const truncate = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);
export const humanize = (name) => name.charAt(0).toUpperCase() + name.slice(1).replaceAll("_", " ");

const INVISIBLE = /(?![\t\n\r])[\p{C}\p{Zl}\p{Zp}]/gu;
const escaped = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;

/** Escape characters that are invisible or reorder text, so that they cannot mislead an approver. */
export const escapeInvisible = (text) =>
  text.replace(INVISIBLE, (character) => character.split("").map(escaped).join(""));

/** Send a JSON object as data, for nodes with a request model, and anything else as text. */
export function parseInput(text) {
  try {
    return text.trimStart().startsWith("{") ? parse(text) : text;
  } catch {
    return text;
  }
}
