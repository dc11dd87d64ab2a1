// Builds elements. A string is always text: nothing in Studio parses HTML, and the page's policy forbids it.

export const h = (spec, ...content) => build(spec, (tag) => document.createElement(tag || "div"), content);
export const svg = (spec, ...content) =>
  build(spec, (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag), content);

/** Replace an element's children. Arrays are flattened, and null, false and "" left out. */
export function fill(element, ...content) {
  const fragment = document.createDocumentFragment();
  for (const child of content.flat(Infinity)) if (child || child === 0) fragment.append(child);
  element.replaceChildren(fragment);
  return element;
}

/** `spec` is "tag.class.class". A plain object before the children holds attributes, `on…` listeners and `style`. */
function build(spec, create, content) {
  const [tag, ...classes] = spec.split(".");
  const element = create(tag);
  if (classes.length) element.classList.add(...classes);
  const attributes = content[0]?.constructor === Object ? content.shift() : {};
  if (tag === "button") element.type = "button";
  fill(element, content);
  for (const [name, value] of Object.entries(attributes)) {
    if (value === undefined || value === null || value === false) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (name === "value") element.value = value;
    else element.setAttribute(name, value === true ? "" : value);
  }
  return element;
}

/** Wrap `work` so that it runs only once the calls have paused for `wait` milliseconds. */
export function debounced(work, wait) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(work, wait);
  };
}

/** Wrap async `work` so that calls made while it runs cause one more run, `rest` milliseconds later. */
export function coalesced(work, rest = 0) {
  let running = false;
  let again = false;
  return async () => {
    again = true;
    if (running) return;
    running = true;
    try {
      while (again) {
        again = false;
        await work();
        await new Promise((resolve) => setTimeout(resolve, rest));
      }
    } finally {
      running = false;
    }
  };
}
