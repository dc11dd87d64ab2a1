// The loading, empty and error states of views, and the wrappers that show them.

import { fill, h } from "./dom.js";

export const loading = () => h(".loading", { role: "status", "aria-label": "Loading" }, h("i"), h("i"), h("i"));
export const emptyState = (title, about, ...actions) => h(".empty", h("h2", title), about && h("p", about), actions);
export const errorNotice = (message, ...actions) => h(".problem", { role: "alert" }, h("span", message), actions);

/**
 * An element that shows the result of the async `render`. `reload()` keeps the old content until the new is ready.
 */
export function asyncView(render, element = h(".stack")) {
  let latest;
  element.reload = async () => {
    const attempt = (latest = {});
    try {
      const content = await render();
      if (latest === attempt) fill(element, content);
    } catch (error) {
      if (latest !== attempt) return;
      if (error.status === undefined) console.error(error);
      fill(element, errorNotice(error.message, h("button.button.small", { onclick: element.reload }, "Try again")));
      addEventListener("reconnected", () => element.isConnected && element.reload(), { once: true });
    }
  };
  fill(element, loading()).reload();
  return element;
}

/** Run a control's action unless it is already running, and report a failure. The control keeps the focus. */
export async function runAction(control, work, report = (message) => toast(message, "bad")) {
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
  const errors = h(".form-problem");
  const onsubmit = (event) => {
    event.preventDefault();
    fill(errors);
    runAction(element, submit, (message) => fill(errors, errorNotice(message)));
  };
  const element = h(spec, { onsubmit }, content.slice(0, -1), errors, content.at(-1));
  return element;
}

export function toast(message, tone = "plain") {
  const element = h(".toast", { "data-tone": tone }, message);
  document.getElementById("toasts").append(element);
  setTimeout(() => element.remove(), tone === "bad" ? 8000 : 2500);
}
