import { navigate } from "../lib/address.js";
import { get, post, randomId, send, startRun, url } from "../lib/api.js";
import { useData } from "../lib/data.js";
import { duration, humanize } from "../lib/format.js";
import { Dialog, TextField } from "../lib/forms.js";
import { html, useMemo, useState } from "../lib/preact.js";
import { Loaded, Notice } from "../lib/states.js";
import { Badge, Button, Time } from "../lib/widgets.js";

export const OPERATORS = { gt: "above", gte: "at least", lt: "below", lte: "at most", eq: "equal to", ne: "not equal to" };

export const UnscheduledAlert = () =>
  html`<${Notice}>Nothing runs it by itself, so its alert is checked only when you choose “Trigger now”.<//>`;

export function Triggers({ agent: { name, status }, onChange }) {
  const [isFiring, setFiring] = useState(false);
  const read = async (part) => (await get(url`/agents/${name}/${part}`)).items;
  const loaded = useData(() => Promise.all(["triggers", "alerts"].map(read)), [name]);
  if (loaded.error?.status === 403) return html`<p class="muted">They are for its owner and for admins.</p>`;
  const changing = (change) => async () => (await change(), Promise.all([loaded.reload(), onChange()]));

  function show([triggers, alerts]) {
    const isPaused = triggers.some(({ paused }) => paused);
    const toggle = changing(() => post(url`/agents/${name}/${isPaused ? "resume" : "pause"}`));
    const activate = changing(() => send("PATCH", url`/agents/${name}`, { status: "active" }));
    return html`${triggers.length + alerts.length
        ? html`<ul class="rows">${triggers.map(triggerRow)}${alerts.map(alertRow)}</ul>`
        : html`<p class="muted">It has none, so it runs only when it is asked.</p>`}
      ${alerts.length > 0 && !triggers.length && html`<${UnscheduledAlert} />`}
      <div class="actions">
        <${Button} onClick=${() => setFiring(true)}>Trigger now<//>
        ${status === "draft"
          ? html`<${Button} onClick=${activate}>Activate<//>`
          : triggers.length > 0 && html`<${Button} onClick=${toggle}>${isPaused ? "Resume" : "Pause"}<//>`}
      </div>
      ${isFiring &&
      html`<${FireDialog} name=${name} isTimed=${triggers.some(({ type }) => type === "time")} onClose=${() => setFiring(false)} />`}`;
  }

  return html`<${Loaded} from=${loaded}>${show}<//>`;
}

function FireDialog({ name, isTimed, onClose }) {
  const [input, setInput] = useState("");
  const key = useMemo(randomId, [input]);
  const hint = isTimed ? "Leave it empty for the schedule's own prompt." : "Its alerts are checked, as after any trigger.";

  async function fire() {
    const run = await startRun(url`/agents/${name}/trigger`, { input: input.trim() || null }, key);
    navigate(url`#/runs/${run.run_id}`);
  }

  return html`<${Dialog} title="Trigger ${name}" action="Run" onSubmit=${fire} onClose=${onClose}>
    <${TextField} label="Input" hint=${hint} rows="3" required=${!isTimed} value=${input} onChange=${setInput} />
  <//>`;
}

const triggerRow = ({ name, type, label, enabled, paused, stopped_because, next_run, skipped_at, skipped_because }) =>
  html`<li>
    <code>${name}</code>
    <span>${label ?? humanize(type)}</span>
    ${stopped_because
      ? html`<${Badge} status="failed" label="Stopped" /><span>${stopped_because}</span>`
      : html`<${Badge} status=${!enabled ? "off" : paused ? "paused" : "active"} />`}
    ${next_run && html`<span class="muted">Next <${Time} at=${next_run} /></span>`}
    ${skipped_at && !stopped_because && html`<span class="muted">Skipped <${Time} at=${skipped_at} />: ${skipped_because}</span>`}
  </li>`;

const alertRow = ({ metric, operator, threshold, cooldown }) =>
  html`<li>
    <code>alert</code>
    <span>When ${metric} is ${OPERATORS[operator]} ${threshold}</span>
    <span class="muted">${cooldown ? `Silent for ${duration(cooldown)} after a message` : "No cooldown"}</span>
  </li>`;
