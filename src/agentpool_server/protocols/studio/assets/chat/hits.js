// Marks the places where a conversation says the phrase that was searched for.

const patternOf = (phrase) => new RegExp(phrase.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&"), "giu");

/** Highlights the phrase in the messages under `root`, without changing the DOM. Returns a function to undo it. */
export function highlight(root, phrase) {
  const ranges = [...root.querySelectorAll(".bubble, .prose")].flatMap((message) => rangesIn(message, phrase));
  CSS.highlights?.set("hit", new Highlight(...ranges));
  return () => CSS.highlights?.delete("hit");
}

/** A hit may span several text nodes, as when a part of it is bold. */
function rangesIn(element, phrase) {
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  const nodes = [];
  let text = "";
  while (walker.nextNode()) {
    nodes.push({ node: walker.currentNode, start: text.length });
    text += walker.currentNode.data;
  }
  return [...text.matchAll(patternOf(phrase))].map(({ index: from, 0: hit }) => {
    const to = from + hit.length;
    const [first, last] = [nodes.findLast(({ start }) => start <= from), nodes.findLast(({ start }) => start < to)];
    const range = new Range();
    range.setStart(first.node, from - first.start);
    range.setEnd(last.node, to - last.start);
    return range;
  });
}
