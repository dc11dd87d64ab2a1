// Renders markdown-it's tokens as elements. No HTML is parsed, so HTML in the text stays text.

import MarkdownIt from "../vendor/markdown-it/markdown-it.esm.min.mjs";
import { Code } from "./code.js";
import { h, html, useMemo } from "./preact.js";

const parser = new MarkdownIt({ linkify: true });
parser.linkify.set({ fuzzyLink: false }); // or a file name such as setup.py would be a link

// At its own limit on nesting the parser drops the rest of the text. Well before that, a block becomes a paragraph.
const MAX_DEPTH = 20;
const paragraph = parser.block.ruler.getRules("").at(-1);
parser.block.ruler.before("table", "too_deep", (state, ...rest) => state.level >= MAX_DEPTH && paragraph(state, ...rest));

const TASK = /^\[([ xX])\] /;
const LINE_BREAK = /<br ?\/?>/i;

export function Markdown({ text }) {
  return useMemo(() => html`<div class="prose">${elementsOf(parser.parse(text, {}))}</div>`, [text]);
}

/** A link, or only its text unless the target is http, https or mailto. */
export function Link({ href, children }) {
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return children;
  return html`<a href=${href} title=${href} target="_blank" rel="noopener noreferrer">${children}</a>`;
}

/** The tokens are a flat list, in which a container has an opening and a closing token. */
function elementsOf(tokens) {
  const open = [{ children: [] }];
  tokens.forEach((token, index) => {
    if (token.nesting > 0) return open.push({ token, children: [] });
    const closed = token.nesting < 0 && open.pop();
    const startsItem = tokens[index - 2]?.type === "list_item_open";
    open.at(-1).children.push(closed ? container(closed.token, closed.children) : leaf(token, startsItem));
  });
  return open[0].children;
}

function container(token, children) {
  if (token.hidden) return children; // a paragraph of a tight list
  switch (token.type) {
    case "link_open":
      return html`<${Link} href=${token.attrGet("href")}>${children}<//>`;
    case "heading_open": // the page has the first two levels
      return h(`h${Math.min(Number(token.tag[1]) + 2, 6)}`, { dir: "auto" }, children);
    case "table_open":
      return html`<div class="scrolls" tabindex="0"><table dir="auto">${children}</table></div>`;
    default: {
      const dir = ["p", "ul", "ol", "blockquote"].includes(token.tag) && token.level === 0 ? "auto" : null;
      return h(token.tag, { dir, start: token.attrGet("start"), style: token.attrGet("style") }, children);
    }
  }
}

function leaf(token, startsItem) {
  switch (token.type) {
    case "inline":
      return [startsItem && takeCheckbox(token.children[0]), elementsOf(token.children)];
    case "fence":
    case "code_block":
      return html`<${Code} value=${token.content.replace(/\n$/, "")} language=${token.info.trim().split(" ")[0]} />`;
    case "code_inline":
      return html`<code>${token.content}</code>`;
    case "image": // loading one could leak data through its address
      return html`<${Link} href=${token.attrGet("src")}>Image: ${token.content || token.attrGet("src")}<//>`;
    case "softbreak":
    case "hardbreak":
      return h("br");
    case "hr":
      return h("hr");
    default: // `<br>` is the only way to break a line in a table's cell
      return token.content.split(LINE_BREAK).map((line, index) => (index ? [h("br"), line] : line));
  }
}

/** Remove the `[x]` that begins a task list's item from its first token, and return a checkbox for it. */
function takeCheckbox(first) {
  const mark = first?.type === "text" && first.content.match(TASK)?.[1];
  if (!mark) return null;
  first.content = first.content.replace(TASK, "");
  return html`<input type="checkbox" disabled checked=${mark !== " "} aria-label="Done" />`;
}
