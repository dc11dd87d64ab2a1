import { at } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { button } from "../lib/widgets.js";

export function breakpoint({ node, run_id, arguments: { step } }, answer) {
  const controls = h(
    ".actions",
    button("Continue", () => answer({ approved: true }), "primary"),
    h("a.button", { href: at`#/runs/${run_id}/debug` }, "Open the debugger"),
  );
  return { title: [node, " is paused before ", h("code", step)], controls };
}
