// Starts a run with breakpoints.

import { graphView } from "../graph/drawing.js";
import { get, post, url } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { parseInput } from "../lib/format.js";
import { form } from "../lib/states.js";
import { field, section } from "../lib/widgets.js";

export async function debugTab({ name }) {
  const breakpoints = new Set();
  const input = h("textarea", { rows: 3, required: true });
  const start = async () => {
    const body = { input: parseInput(input.value), breakpoints: [...breakpoints], wait: false };
    location.hash = url`#/runs/${(await post(url`/agents/${name}/invoke`, body)).run_id}/debug`;
  };
  const graph = graphView(await get(url`/agents/${name}/graph`), { breakpoints });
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
