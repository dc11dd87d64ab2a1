// Starts a run with breakpoints.

import { graphOf } from "../graph/drawing.js";
import { at, get, post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { asInput } from "../lib/format.js";
import { form } from "../lib/states.js";
import { field, section } from "../lib/widgets.js";

export async function debugTab({ name }) {
  const breakpoints = new Set();
  const input = h("textarea", { rows: 3, required: true });
  const start = async () => {
    const body = { input: asInput(input.value), breakpoints: [...breakpoints], wait: false };
    location.hash = at`#/runs/${(await post(at`/agents/${name}/invoke`, body)).run_id}/debug`;
  };
  const graph = graphOf(await get(at`/agents/${name}/graph`), { breakpoints });
  return [
    section("Breakpoints", h("p.hint", "Choose a step to pause before it."), graph),
    form(
      "form.stack",
      start,
      field("Input", input),
      h(".actions", h("button.button.primary", { type: "submit" }, "Start the run")),
    ),
  ];
}
