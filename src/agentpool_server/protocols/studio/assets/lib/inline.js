// Markdown within a line. Every repeat is bounded, so that no text can make the search slow.

import { h } from "./dom.js";

const DEEPEST = 6;
const MARKS = new RegExp(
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

export function inline(text, depth = 0) {
  if (depth > DEEPEST) return [text];
  const nodes = [];
  let position = 0;
  for (const found of text.matchAll(MARKS)) {
    nodes.push(text.slice(position, found.index), marked(found.groups, depth + 1) ?? found[0]);
    position = found.index + found[0].length;
  }
  return [...nodes, text.slice(position)];
}

/** Null unless it leads to the web or to mail. */
export function link(target, ...content) {
  if (!/^(https?:\/\/|mailto:)/i.test(target)) return null;
  return h("a", { href: target, title: target, target: "_blank", rel: "noopener noreferrer" }, content);
}

function marked({ escaped, code, image, label, target, both, strong, strongToo, struck, em, emToo, bare }, depth) {
  if (escaped) return escaped;
  if (code) return h("code", code);
  // An image's address can carry data out, so it is only ever a link.
  if (target) return link(target, image ? `Image: ${label || target}` : inline(label || target, depth));
  if (bare) return link(bare, bare);
  if (both) return h("strong", h("em", inline(both, depth)));
  if (struck) return h("del", inline(struck, depth));
  return h(em || emToo ? "em" : "strong", inline(strong ?? strongToo ?? em ?? emToo, depth));
}
