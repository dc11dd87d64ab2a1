// Runs the React page on stdin as a user would, in a simulated browser. Prints the page's text after each step.
import { text } from "node:stream/consumers";
import { build } from "esbuild";
import { Window } from "happy-dom";

const [refund, slow] = process.argv.slice(2);
const window = new Window();
const { document } = window;
Object.assign(globalThis, { window, document, FormData: window.FormData });

const { outputFiles } = await build({
  stdin: { contents: await text(process.stdin), loader: "jsx" },
  jsx: "automatic",
  format: "esm",
  write: false,
});
const code = outputFiles[0].text.replace(/from "([^"]+)"/g, (_, name) => `from "${import.meta.resolve(name)}"`);
const { default: Page } = await import(`data:text/javascript,${encodeURIComponent(code)}`);
const { createElement } = await import("react");
const { createRoot } = await import("react-dom/client");

let root;
function open() {
  root?.unmount();
  root = createRoot(document.body.appendChild(document.createElement("main")));
  root.render(createElement(Page, { id: "react-page" }));
}

function until(find) {
  return new Promise((resolve, reject) => {
    const timer = setInterval(() => find() && (clearInterval(timer), clearTimeout(limit), resolve(find())), 10);
    const limit = setTimeout(() => reject(new Error(`Never came: ${find}\n${document.body.innerHTML}`)), 15_000);
  });
}

const button = (label) => until(() => [...document.querySelectorAll("button")].find((b) => b.textContent === label && !b.disabled));
const shown = (words) => until(() => document.body.textContent.includes(words));

async function say(words) {
  const send = await button("Send");
  document.querySelector("input").value = words;
  document.querySelector("form").requestSubmit(send);
}

open();
await say(refund);
await button("Approve");
open();
await button("Send");
(await button("Approve")).click();
await shown("refunded order 7");
await say(slow);
await shown("So far");
open();
await shown("So far");
(await button("Stop")).click();
await say("Bye");
await shown("desk says: Bye");
console.log(document.body.textContent);
process.exit(0);
