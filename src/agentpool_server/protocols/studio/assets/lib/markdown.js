// Renders Markdown as DOM elements. HTML in it stays text.

import { h } from "./dom.js";
import { code } from "./widgets.js";

const MAX_BLOCK_DEPTH = 8;
const MAX_COLUMNS = 50;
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
    const blocks = parseBlocks(text.split(/\r?\n/), 0);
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

function parseBlocks(lines, depth) {
  const blocks = [];
  for (let start = 0; start < lines.length;) {
    if (!lines[start].trim()) {
      start++;
      continue;
    }
    const [continues, build] = blockParser(lines, start, depth);
    let end = start + 1;
    while (end < lines.length && continues(end)) end++;
    const blockLines = lines.slice(start, end);
    blocks.push({ lines: blockLines, build: () => build(blockLines, depth + 1) });
    start = end;
  }
  return blocks;
}

/** For the block that starts here: a test of whether a later line belongs to it, and a function that builds it. */
function blockParser(lines, start, depth) {
  const first = lines[start];
  const fence = first.match(FENCE)?.[1];
  if (fence) {
    const closes = (line) => line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim());
    const body = (blockLines) =>
      blockLines.slice(1, blockLines.length > 1 && closes(blockLines.at(-1)) ? -1 : undefined);
    return [(at) => at === start + 1 || !closes(lines[at - 1]), (blockLines) => code(body(blockLines).join("\n"))];
  }
  if (HEADING.test(first)) return [() => false, heading];
  if (RULE.test(first)) return [() => false, () => h("hr")];
  if (depth < MAX_BLOCK_DEPTH && QUOTE.test(first)) return [(at) => QUOTE.test(lines[at]), quote];
  if (depth < MAX_BLOCK_DEPTH && ITEM.test(first)) {
    const numbered = (line) => line.match(ITEM)[1] !== undefined;
    const belongs = (line = "") => /^( {2}|\t)/.test(line) || (ITEM.test(line) && numbered(line) === numbered(first));
    return [(at) => belongs(lines[at].trim() ? lines[at] : lines[at + 1]), list];
  }
  if (startsTable(lines, start)) return [(at) => lines[at].includes("|"), table];
  const interrupts = (at) =>
    [FENCE, HEADING, RULE, QUOTE, ITEM].some((it) => it.test(lines[at])) || startsTable(lines, at);
  return [(at) => lines[at].trim() && !interrupts(at), (blockLines) => h("p", inline(blockLines.join("\n")))];
}

const nested = (lines, depth) => parseBlocks(lines, depth).map((block) => block.build());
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
      .split(/(?<!\\)\|/, MAX_COLUMNS)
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

const MAX_INLINE_DEPTH = 6;
// Every repetition is bounded, so that no text can make matching slow.
const INLINE_SYNTAX = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<!`)(?<ticks>`{1,3})(?!`)(?<code>[^]{1,1000}?)(?<!`)\k<ticks>(?!`)/,
    /(?<image>!?)\[(?<label>[^[\]\n]{0,300})\]\((?<target>(?:[^\s()]|\([^\s()]{0,100}\)){1,2000})(?: "[^"\n]{0,200}")?\)/,
    /\*\*\*(?<both>[^\s*](?:[^*]{0,500}[^\s*])?)\*\*\*/,
    /\*\*(?<strong>[^\s*](?:[^]{0,500}?\S)??)\*\*(?!\*)/,
    /(?<!\w)__(?<strongToo>[^\s_](?:[^]{0,500}?\S)??)__(?!\w)/,
    /~~(?<struck>[^\s~](?:[^~]{0,500}[^\s~])?)~~/,
    /(?<![\w*])\*(?<em>[^\s*](?:[^*]{0,500}[^\s*])?)\*/,
    /(?<!\w)_(?<emToo>[^\s_](?:[^_]{0,500}[^\s_])?)_(?!\w)/,
    /(?<bare>https?:\/\/[^\s<>]{0,2000}[^\s<>.,;:!?'")\]*_])/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

function inline(text, depth = 0) {
  if (depth > MAX_INLINE_DEPTH) return [text];
  const nodes = [];
  let position = 0;
  for (const match of text.matchAll(INLINE_SYNTAX)) {
    nodes.push(text.slice(position, match.index), inlineElement(match.groups, depth + 1) ?? match[0]);
    position = match.index + match[0].length;
  }
  return [...nodes, text.slice(position)];
}

/** A link, or null unless the target is http, https or mailto. */
export function link(target, ...content) {
  if (!/^(https?:\/\/|mailto:)/i.test(target)) return null;
  return h("a", { href: target, title: target, target: "_blank", rel: "noopener noreferrer" }, content);
}

function inlineElement(
  { escaped, code, image, label, target, both, strong, strongToo, struck, em, emToo, bare },
  depth,
) {
  if (escaped) return escaped;
  if (code) return h("code", code);
  // Loading an image could leak data through its URL, so it is shown only as a link.
  if (target) return link(target, image ? `Image: ${label || target}` : inline(label || target, depth));
  if (bare) return link(bare, bare);
  if (both) return h("strong", h("em", inline(both, depth)));
  if (struck) return h("del", inline(struck, depth));
  return h(em || emToo ? "em" : "strong", inline(strong ?? strongToo ?? em ?? emToo, depth));
}
