// Breakpoints on the graph, the checkpoints so far, and the one that is chosen.

import { graphOf } from "../graph/drawing.js";
import { at, get, post, send } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { toast } from "../lib/states.js";
import { badge, section, tag } from "../lib/widgets.js";
import { checkpointPanel } from "./checkpoint.js";

const EVERY_STEP = "*";

/** An element with `show(run, checkpoints)`. */
export async function debuggerFor(runId, outline, me) {
  const breakpoints = new Set((await get(at`/runs/${runId}/breakpoints`)).breakpoints);
  breakpoints.delete(EVERY_STEP);
  let [run, checkpoints, chosen, shown] = [null, [], null, null];

  // At other times they go along with the next Continue or Re-run.
  const onToggle = () =>
    ["waiting", "queued"].includes(run.status) &&
    send("PUT", at`/runs/${runId}/breakpoints`, { breakpoints: [...breakpoints] }).catch((error) =>
      toast(error.message, "bad"),
    );

  const actions = {
    apply: (change) => send("PATCH", at`/runs/${runId}/state`, change),
    // Later edits count from what was saved, and the input may have followed from the state.
    showSaved(saved) {
      checkpoints = checkpoints.map((it) => (it.path === saved.path ? saved : it));
      shown = null;
      paint();
      panel.querySelector("textarea")?.focus();
    },
    async resume(isOneStep) {
      await post(at`/runs/${runId}/continue`, {
        breakpoints: [...breakpoints, ...(isOneStep ? [EVERY_STEP] : [])],
        wait: false,
      });
      chosen = null;
    },
    async rerun(change) {
      const fork = await post(at`/runs/${runId}/rerun`, { ...change, breakpoints: [...breakpoints], wait: false });
      location.hash = at`#/runs/${fork.run_id}/debug`;
    },
  };

  const graph = outline && graphOf(outline, { breakpoints, onToggle });
  const list = h("ol.checkpoints", { "aria-label": "Checkpoints" });
  const panel = h("div");

  function paint() {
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
          entry(it, it === current, () => ((chosen = it.path), paint())),
        ),
      ),
    );
    list.querySelectorAll("button")[focused]?.focus();
    // Built again only if it is another, so that edits are not lost.
    const identity = `${current.path} ${current.status} ${Boolean(run.ended_at)}`;
    if (identity !== shown) fill(panel, checkpointPanel(current, run, me, actions));
    shown = identity;
  }

  const element = h(
    ".run.stack.loose",
    graph && section("Breakpoints", h("p.hint", "Choose a step to pause before it."), graph),
    h(".debugger", section("Checkpoints", list), panel),
  );
  element.show = (...news) => {
    [run, checkpoints] = news;
    graph?.light(checkpoints);
    paint();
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
