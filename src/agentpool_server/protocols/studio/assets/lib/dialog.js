import { h } from "./dom.js";
import { form } from "./states.js";

/** Show a form in a modal dialog, which closes once `submit` has succeeded. */
export function openDialog(title, content, action, submit) {
  const close = () => dialog.close();
  const buttons = h(
    ".actions.end",
    h("button.button", { onclick: close }, "Cancel"),
    h("button.button.primary", { type: "submit" }, action),
  );
  const body = form("form.stack", async () => (await submit(), close()), h("h2", title), content, buttons);
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, body);
  addEventListener("hashchange", close, { once: true });
  document.body.append(dialog);
  dialog.showModal();
}
