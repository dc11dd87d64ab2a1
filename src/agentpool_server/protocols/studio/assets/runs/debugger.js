// The debugger: breakpoints on the graph, the list of checkpoints, and the selected checkpoint.

import { GraphView } from "../graph/drawing.js";
import { visitNames } from "../graph/visits.js";
import { navigate } from "../lib/address.js";
import { post, send, url } from "../lib/api.js";
import { useDraft } from "../lib/drafts.js";
import { Check } from "../lib/forms.js";
import { html, useRef, useState } from "../lib/preact.js";
import { toast } from "../lib/states.js";
import { Badge, Section, Tag } from "../lib/widgets.js";
import { changeOf, CheckpointPanel } from "./checkpoint.js";

const EVERY_STEP = "*";

export function BreakpointPicker({ breakpoints, onBreakpoints, ...graph }) {
  const named = breakpoints.filter((name) => name !== EVERY_STEP);
  const setEvery = (isOn) => onBreakpoints(isOn ? [...named, EVERY_STEP] : named);
  return html`<${Section} title="Breakpoints" hint="Choose a step to pause before it.">
    <${GraphView} breakpoints=${breakpoints} onBreakpoints=${onBreakpoints} ...${graph} />
    <${Check} value=${breakpoints.includes(EVERY_STEP)} onChange=${setEvery}>Pause before every step<//>
  <//>`;
}

/** `stored` are the run's breakpoints. */
export function Debugger({ run, graph, checkpoints, stored, reload }) {
  const path = url`/runs/${run.run_id}`;
  const [breakpoints, setBreakpoints] = useBreakpoints(run, stored);
  const [chosen, setChosen] = useState(null);
  const [edits, edit, discardEdits] = useDraft(`edits ${run.run_id}`, {}); // by the path of their checkpoint
  const paused = checkpoints.filter(({ status }) => status === "paused");
  const current = checkpoints.find((it) => it.path === chosen) ?? paused[0] ?? checkpoints.at(-1);
  const names = visitNames(checkpoints);

  /** Several branches may be paused, and each may have been edited. */
  async function applyEdits() {
    const changes = paused.map((it) => changeOf(it, edits[it.path])).filter(Boolean);
    for (const change of changes) await send("PATCH", `${path}/state`, change);
    if (changes.length) await reload();
    discardEdits();
    return changes.length > 0;
  }

  const actions = {
    save: async () => toast((await applyEdits()) ? "Saved" : "Nothing was changed"),
    async resume(options) {
      await applyEdits();
      await post(`${path}/continue`, { ...options, wait: false });
      setChosen(null);
    },
    async rerun() {
      const change = changeOf(current, edits[current.path]);
      const fork = await post(`${path}/rerun`, { path: current.path, ...change, breakpoints, wait: false });
      discardEdits();
      navigate(url`#/runs/${fork.run_id}/debug`);
    },
  };

  const entry = (it) =>
    html`<li key=${it.path}>
      <button type="button" title=${it.path} aria-current=${it === current ? "true" : null} onClick=${() => setChosen(it.path)}>
        <span class="clipped">${it.path ? names.get(it.path) : "The whole run"}</span>
        ${edits[it.path] ? html`<${Tag}>Unsaved<//>` : it.edited && html`<${Tag}>Edited<//>`}
        ${it.reused ? html`<${Tag}>Reused<//>` : html`<${Badge} status=${it.status} />`}
      </button>
    </li>`;
  return html`${graph &&
    html`<${BreakpointPicker} outline=${graph} name=${run.agent} checkpoints=${checkpoints} breakpoints=${breakpoints}
      onBreakpoints=${setBreakpoints} />`}
    <div class="debugger">
      <${Section} title="Checkpoints"><ol class="checkpoints" aria-label="Checkpoints">${checkpoints.map(entry)}</ol><//>
      <${CheckpointPanel} key=${current.path} checkpoint=${current} name=${names.get(current.path)} run=${run}
        texts=${edits[current.path]} onEdit=${(texts) => edit({ [current.path]: texts })} actions=${actions} />
    </div>`;
}

/** An unfinished run gets each change at once. Those of a run that has ended are for its re-run. */
function useBreakpoints({ run_id: runId, ended_at: ended }, stored) {
  const path = url`/runs/${runId}/breakpoints`;
  const [changed, setChanged] = useState(null);
  // The server drops a run's breakpoints as it ends, so the page keeps the last that it saw.
  const last = useRef(stored);
  if (!ended && stored.length) last.current = stored;
  const shown = changed ?? last.current;

  function change(breakpoints) {
    setChanged(breakpoints);
    if (!ended) send("PUT", path, { breakpoints }).catch((error) => (setChanged(shown), toast(error.message, "bad")));
  }

  return [shown, change];
}
