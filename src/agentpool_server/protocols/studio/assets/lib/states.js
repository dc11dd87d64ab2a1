// Loading, empty and failed: what is shown when there is nothing else to show.

import { fill, h } from "./dom.js";

export const loading = () => h(".loading", { role: "status", "aria-label": "Loading" }, h("i"), h("i"), h("i"));
export const empty = (title, about, ...actions) => h(".empty", h("h2", title), about && h("p", about), actions);
export const problem = (message, ...actions) => h(".problem", { role: "alert" }, h("span", message), actions);

/** An element that shows what the async `render` gives. `reload()` renders again, keeping the old until then. */
export function loaded(render, element = h(".stack")) {
  let latest;
  element.reload = async () => {
    const mine = (latest = {});
    try {
      const content = await render();
      if (latest === mine) fill(element, content);
    } catch (error) {
      if (latest !== mine) return;
      if (error.status === undefined) console.error(error);
      fill(element, problem(error.message, h("button.button.small", { onclick: element.reload }, "Try again")));
      addEventListener("reconnected", () => element.isConnected && element.reload(), { once: true });
    }
  };
  fill(element, loading()).reload();
  return element;
}

/** Do a control's work once at a time, and say so if it fails. The control keeps the focus. */
export async function act(control, work, report = (message) => toast(message, "bad")) {
  if (control.ariaBusy === "true") return;
  control.ariaBusy = "true";
  try {
    await work();
  } catch (error) {
    report(error.message);
  } finally {
    control.ariaBusy = null;
  }
}

/** A form that shows, above its last child, why `submit` failed. */
export function form(spec, submit, ...content) {
  const said = h(".form-problem");
  const onsubmit = (event) => {
    event.preventDefault();
    fill(said);
    act(element, submit, (message) => fill(said, problem(message)));
  };
  const element = h(spec, { onsubmit }, content.slice(0, -1), said, content.at(-1));
  return element;
}

export function toast(message, tone = "plain") {
  const element = h(".toast", { "data-tone": tone }, message);
  document.getElementById("toasts").append(element);
  setTimeout(() => element.remove(), tone === "bad" ? 8000 : 2500);
}
