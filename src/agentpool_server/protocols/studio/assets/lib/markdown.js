// Markdown's blocks, as elements. HTML in it stays text.

import { h } from "./dom.js";
import { inline } from "./inline.js";
import { code } from "./widgets.js";

const DEEPEST = 8;
const WIDEST = 50;
const FENCE = /^ {0,3}(`{3,}|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) (.*)/;
const RULE = /^ {0,3}([-*_])(?: ?\1){2,200} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^ {0,3}(?:[-*+]|(\d{1,9})[.)]) {1,4}/;

/** An element with `show(text)`. As text streams in, only the blocks that changed are built again. */
export function markdown(text = "") {
  const element = h(".prose");
  let shown = [];
  element.show = (text) => {
    const blocks = blocksOf(text.split(/\r?\n/), 0);
    const sources = blocks.map((block) => block.lines.join("\n"));
    let same = 0;
    while (same < sources.length && sources[same] === shown[same]) same++;
    for (let extra = shown.length - same; extra > 0; extra--) element.lastChild.remove();
    for (const block of blocks.slice(same)) element.append(block.build());
    shown = sources;
  };
  element.show(text);
  return element;
}

function blocksOf(lines, depth) {
  const blocks = [];
  for (let start = 0; start < lines.length;) {
    if (!lines[start].trim()) {
      start++;
      continue;
    }
    const [goesOn, build] = kindOf(lines, start, depth);
    let end = start + 1;
    while (end < lines.length && goesOn(end)) end++;
    const own = lines.slice(start, end);
    blocks.push({ lines: own, build: () => build(own, depth + 1) });
    start = end;
  }
  return blocks;
}

/** Whether a later line still belongs to the block that starts here, and what builds it. */
function kindOf(lines, start, depth) {
  const first = lines[start];
  const fence = first.match(FENCE)?.[1];
  if (fence) {
    const closes = (line) => line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim());
    const body = (own) => own.slice(1, own.length > 1 && closes(own.at(-1)) ? -1 : undefined);
    return [(at) => at === start + 1 || !closes(lines[at - 1]), (own) => code(body(own).join("\n"))];
  }
  if (HEADING.test(first)) return [() => false, heading];
  if (RULE.test(first)) return [() => false, () => h("hr")];
  if (depth < DEEPEST && QUOTE.test(first)) return [(at) => QUOTE.test(lines[at]), quote];
  if (depth < DEEPEST && ITEM.test(first)) {
    const numbered = (line) => line.match(ITEM)[1] !== undefined;
    const belongs = (line = "") => /^( {2}|\t)/.test(line) || (ITEM.test(line) && numbered(line) === numbered(first));
    return [(at) => belongs(lines[at].trim() ? lines[at] : lines[at + 1]), list];
  }
  if (startsTable(lines, start)) return [(at) => lines[at].includes("|"), table];
  const interrupts = (at) =>
    [FENCE, HEADING, RULE, QUOTE, ITEM].some((it) => it.test(lines[at])) || startsTable(lines, at);
  return [(at) => lines[at].trim() && !interrupts(at), (own) => h("p", inline(own.join("\n")))];
}

const nested = (lines, depth) => blocksOf(lines, depth).map((block) => block.build());
const quote = (lines, depth) =>
  h(
    "blockquote",
    nested(
      lines.map((line) => line.replace(QUOTE, "")),
      depth,
    ),
  );
const startsTable = (lines, at) => lines[at].includes("|") && /^(?=.*\|)(?=.*-)[\s|:-]+$/.test(lines[at + 1] ?? "");

function heading([line]) {
  const [, marks, text] = line.match(HEADING);
  return h(`h${Math.min(marks.length + 2, 6)}`, inline(text));
}

function list(lines, depth) {
  const [marker, number] = lines[0].match(ITEM);
  const level = lines[0].search(/\S/);
  const indent = new RegExp(`^( {1,${marker.length}}|\t)`);
  const items = [];
  for (const line of lines) {
    if (ITEM.test(line) && line.search(/\S/) < level + 2) items.push([line.replace(ITEM, "")]);
    else items.at(-1).push(line.replace(indent, ""));
  }
  return h(
    number ? "ol" : "ul",
    { start: number },
    items.map((item) => h("li", nested(item, depth))),
  );
}

function table(lines) {
  const cells = (line) =>
    line
      .trim()
      .replace(/^\||\|$/g, "")
      .split(/(?<!\\)\|/, WIDEST)
      .map((cell) => cell.trim());
  const [head, rule, ...rows] = lines.map(cells);
  const align = (column) => (/^:.*:$/.test(rule[column]) ? "center" : /:$/.test(rule[column]) ? "right" : "left");
  const row = (tag, row) =>
    h(
      "tr",
      row.map((cell, at) => h(tag, { style: { textAlign: align(at) } }, inline(cell))),
    );
  return h(
    ".scrolls",
    h(
      "table",
      h("thead", row("th", head)),
      h(
        "tbody",
        rows.map((cells) => row("td", cells)),
      ),
    ),
  );
}
