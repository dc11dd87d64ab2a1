// Starts a run with breakpoints.

import { navigate } from "../lib/address.js";
import { get, randomId, startRun, url } from "../lib/api.js";
import { useData } from "../lib/data.js";
import { useDraft } from "../lib/drafts.js";
import { inputFor } from "../lib/format.js";
import { Form, Submit, TextField } from "../lib/forms.js";
import { html, useMemo, useState } from "../lib/preact.js";
import { Loaded } from "../lib/states.js";
import { BreakpointPicker } from "../runs/debugger.js";

export function DebugTab({ agent }) {
  const outline = useData(() => get(url`/agents/${agent.name}/graph`), [agent.name]);
  const [{ text }, change, discard] = useDraft(`debug ${agent.name}`, { text: "" });
  const [breakpoints, setBreakpoints] = useState([]);
  const key = useMemo(randomId, [text, breakpoints]);

  async function start() {
    const run = await startRun(url`/agents/${agent.name}/invoke`, { input: inputFor(agent, text), breakpoints }, key);
    discard();
    navigate(url`#/runs/${run.run_id}/debug`);
  }

  const show = (outline) =>
    html`<${BreakpointPicker} outline=${outline} name=${agent.name} breakpoints=${breakpoints} onBreakpoints=${setBreakpoints} />
      <${Form} onSubmit=${start} actions=${html`<${Submit}>Start the run<//>`}>
        <${TextField} label="Input" rows="3" required value=${text} onChange=${(text) => change({ text })} />
      <//>`;
  return html`<${Loaded} from=${outline}>${show}<//>`;
}
