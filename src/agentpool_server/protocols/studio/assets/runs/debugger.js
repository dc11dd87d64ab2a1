// The debugger: breakpoints on the graph, the list of checkpoints, and the selected checkpoint.

import { graphView } from "../graph/drawing.js";
import { get, post, send, url } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { toast } from "../lib/states.js";
import { badge, section, tag } from "../lib/widgets.js";
import { checkpointPanel } from "./checkpoint.js";

const EVERY_STEP = "*";

/** An element with `show(run, checkpoints)`. */
export async function debuggerView(runId, outline, me) {
  const breakpoints = new Set((await get(url`/runs/${runId}/breakpoints`)).breakpoints);
  breakpoints.delete(EVERY_STEP);
  let [run, checkpoints, chosen, shown] = [null, [], null, null];

  // In other states, the breakpoints are sent with the next Continue or Re-run.
  const onToggle = () =>
    ["waiting", "queued"].includes(run.status) &&
    send("PUT", url`/runs/${runId}/breakpoints`, { breakpoints: [...breakpoints] }).catch((error) =>
      toast(error.message, "bad"),
    );

  const actions = {
    apply: (change) => send("PATCH", url`/runs/${runId}/state`, change),
    // Show what was saved: later edits build on it, and a changed state may have changed the input.
    showSaved(saved) {
      checkpoints = checkpoints.map((it) => (it.path === saved.path ? saved : it));
      shown = null;
      render();
      panel.querySelector("textarea")?.focus();
    },
    async resume(isOneStep) {
      await post(url`/runs/${runId}/continue`, {
        breakpoints: [...breakpoints, ...(isOneStep ? [EVERY_STEP] : [])],
        wait: false,
      });
      chosen = null;
    },
    async rerun(change) {
      const fork = await post(url`/runs/${runId}/rerun`, { ...change, breakpoints: [...breakpoints], wait: false });
      location.hash = url`#/runs/${fork.run_id}/debug`;
    },
  };

  const graph = outline && graphView(outline, { breakpoints, onToggle });
  const list = h("ol.checkpoints", { "aria-label": "Checkpoints" });
  const panel = h("div");

  function render() {
    const current =
      checkpoints.find(({ path }) => path === chosen) ??
      checkpoints.find(({ status }) => status === "paused") ??
      checkpoints.at(-1);
    const focused = [...list.querySelectorAll("button")].indexOf(document.activeElement);
    fill(
      list,
      checkpoints.map((it) =>
        h(
          "li",
          entry(it, it === current, () => ((chosen = it.path), render())),
        ),
      ),
    );
    list.querySelectorAll("button")[focused]?.focus();
    // Rebuild the panel only for another checkpoint or status, so that edits are not lost.
    const identity = `${current.path} ${current.status} ${Boolean(run.ended_at)}`;
    if (identity !== shown) fill(panel, checkpointPanel(current, run, me, actions));
    shown = identity;
  }

  const element = h(
    ".run.stack.loose",
    graph && section("Breakpoints", h("p.hint", "Choose a step to pause before it."), graph),
    h(".debugger", section("Checkpoints", list), panel),
  );
  element.show = (...latest) => {
    [run, checkpoints] = latest;
    graph?.showStatuses(checkpoints);
    render();
  };
  return element;
}

const entry = ({ path, step, status, edited, reused }, isCurrent, onclick) =>
  h(
    "button",
    { onclick, "aria-current": isCurrent && "true", title: path },
    h("span.clipped", path ? step : "The whole run"),
    edited && tag("Edited"),
    reused ? tag("Reused") : badge(status),
  );
