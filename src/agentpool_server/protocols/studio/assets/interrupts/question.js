import { h } from "../lib/dom.js";
import { form } from "../lib/states.js";
import { button } from "../lib/widgets.js";

export function question({ id, node, arguments: { question, options, multiple } }, answer) {
  const boxes = options.map(({ label }) =>
    h("input", { type: multiple ? "checkbox" : "radio", name: id, value: label }),
  );
  const choices = options.map(({ label, description }, index) =>
    h("label.check", boxes[index], h("span", label, description && h("span.hint", description))),
  );
  const own = h("input", { placeholder: options.length ? "Or your own words" : "", "aria-label": "Your answer" });
  const reply = () => {
    const values = [...boxes.filter((box) => box.checked).map((box) => box.value), own.value.trim()].filter(Boolean);
    if (!values.length) throw new Error("Give an answer, or dismiss the question.");
    return answer({ value: multiple ? values : values.at(-1) });
  };
  const actions = h(
    ".actions",
    h("button.button.primary", { type: "submit" }, "Answer"),
    button("Dismiss", () => answer({ approved: false })),
  );
  return {
    title: `${node} asks`,
    details: h("p.plain", question),
    controls: form("form.stack", reply, choices, own, actions),
  };
}
