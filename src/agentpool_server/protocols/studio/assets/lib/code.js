// Blocks of code or data, coloured by highlight.js.

import { useData } from "./data.js";
import { asText } from "./format.js";
import { html, useMemo, useState } from "./preact.js";
import { Button, CopyButton } from "./widgets.js";

const MAX_LENGTH = 20_000;
const ENTITIES = { "&amp;": "&", "&lt;": "<", "&gt;": ">", "&quot;": '"', "&#x27;": "'" };

// It is large, and text is readable without it.
const loadHighlighter = () => import("../vendor/hljs/highlight.min.js").then(({ default: it }) => it, () => null);

/** Shows text as it is, and any other `value` as JSON. */
export function Code({ value, language = typeof value === "string" ? null : "json" }) {
  const [isWhole, setWhole] = useState(false);
  const text = asText(value) ?? "";
  const highlighter = useData(async () => (language ? loadHighlighter() : null), [Boolean(language)]).data;
  const shown = useMemo(() => {
    if (text.length > MAX_LENGTH) return isWhole ? text : text.slice(0, MAX_LENGTH);
    return highlighter?.getLanguage(language) ? spansOf(highlighter.highlight(text, { language }).value) : text;
  }, [text, language, highlighter, isWhole]);
  const isCut = text.length > MAX_LENGTH && !isWhole;
  return html`<div class="code">
    <pre tabindex="0" dir="ltr">${shown}</pre>
    <${CopyButton} text=${text} />
    ${isCut && html`<${Button} kind="small" onClick=${() => setWhole(true)}>Show all<//>`}
  </div>`;
}

/** highlight.js gives markup, which the page may not parse. It holds only spans with a class, and escaped text. */
function spansOf(markup) {
  const open = [{ children: [] }];
  for (const [piece, classes] of markup.matchAll(/<span class="([^"]*)">|<\/span>|[^<]+/g)) {
    if (classes !== undefined) open.push({ classes, children: [] });
    else if (piece !== "</span>") open.at(-1).children.push(piece.replace(/&[#\w]+;/g, (name) => ENTITIES[name]));
    else {
      const closed = open.pop();
      open.at(-1).children.push(html`<span class=${closed.classes}>${closed.children}</span>`);
    }
  }
  return open[0].children;
}
