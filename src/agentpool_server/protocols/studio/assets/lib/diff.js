// Shows a change to a file as a line diff.

import { escapeInvisible } from "./format.js";
import { h, html, useMemo } from "./preact.js";

const TAGS = { "+": "ins", "-": "del", " ": "span" };
const CONTEXT = 3;
const MAX_COMPARISONS = 4_000_000;

export function Diff({ change: { path, old, new: changed } }) {
  const rows = useMemo(() => rowsOf(diffLines(linesOf(old), linesOf(changed))), [old, changed]);
  return html`<figure class="diff">
    <figcaption>${escapeInvisible(path)}${old === null && " (new file)"}</figcaption>
    <pre tabindex="0">${rows}</pre>
  </figure>`;
}

function rowsOf(lines) {
  const isNearChange = (index) =>
    lines.slice(Math.max(index - CONTEXT, 0), index + CONTEXT + 1).some(([sign]) => sign !== " ");
  return lines.map(([sign, text], index) => {
    if (isNearChange(index)) return h(TAGS[sign], null, `${sign} ${escapeInvisible(text)}`);
    return (index === 0 || isNearChange(index - 1)) && html`<span class="muted">⋯</span>`;
  });
}

const linesOf = (text) => (text ? text.replace(/\n$/, "").split("\n") : []);
const withSign = (sign, lines) => lines.map((line) => [sign, line]);

function diffLines(before, after) {
  const shorter = Math.min(before.length, after.length);
  let head = 0;
  let tail = 0;
  while (head < shorter && before[head] === after[head]) head++;
  while (head + tail < shorter && before.at(-1 - tail) === after.at(-1 - tail)) tail++;
  const middle = alignLines(before.slice(head, before.length - tail), after.slice(head, after.length - tail));
  return [...withSign(" ", before.slice(0, head)), ...middle, ...withSign(" ", before.slice(before.length - tail))];
}

/** Align by the longest common subsequence, unless that would take too long. */
function alignLines(before, after) {
  const lines = [];
  let [i, j] = [0, 0];
  if (before.length * after.length <= MAX_COMPARISONS) {
    const common = Array.from({ length: before.length + 1 }, () => new Uint16Array(after.length + 1));
    for (let a = before.length - 1; a >= 0; a--)
      for (let b = after.length - 1; b >= 0; b--)
        common[a][b] = before[a] === after[b] ? common[a + 1][b + 1] + 1 : Math.max(common[a + 1][b], common[a][b + 1]);
    while (i < before.length && j < after.length) {
      if (before[i] === after[j]) (lines.push([" ", before[i++]]), j++);
      else lines.push(common[i + 1][j] >= common[i][j + 1] ? ["-", before[i++]] : ["+", after[j++]]);
    }
  }
  return [...lines, ...withSign("-", before.slice(i)), ...withSign("+", after.slice(j))];
}
