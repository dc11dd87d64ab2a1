// The form for a stored agent. Settings that it has no field for are kept unchanged.

import { get, getAll } from "../lib/api.js";
import { useData, useDebounced } from "../lib/data.js";
import { Check, Form, SelectField, Submit, TextField } from "../lib/forms.js";
import { html, useState } from "../lib/preact.js";
import { Loaded } from "../lib/states.js";
import { Section, Time } from "../lib/widgets.js";
import { ToolBrowser } from "./tools.js";
import { OPERATORS, UnscheduledAlert } from "./triggers.js";

const FORMATS = { json: "Plain JSON", slack: "Slack", discord: "Discord" };
const STATUSES = { active: "Active", draft: "Draft: its schedule does not run", paused: "Paused" };
const DEFAULT_COOLDOWN = 900;

export const localZone = () => Intl.DateTimeFormat().resolvedOptions().timeZone;

/** What the form's fields hold for a definition. A schedule or an alert keeps its values while it is switched off. */
export function definitionFields(agent) {
  const alert = { metric: "", operator: "gt", threshold: "", format: "json", cooldown: DEFAULT_COOLDOWN, ...agent.alert };
  return {
    name: "",
    status: "active",
    system_prompt: "",
    tools: [],
    ...agent,
    schedule: { cron: "", prompt: "", timezone: localZone(), ...agent.schedule, isOn: Boolean(agent.schedule) },
    alert: { ...alert, minutes: alert.cooldown / 60, isOn: Boolean(agent.alert) },
  };
}

function definitionOf({ schedule: { isOn: isScheduled, ...schedule }, alert: { isOn, minutes, ...alert }, ...agent }, webhook) {
  const numbers = { threshold: Number(alert.threshold), cooldown: Math.round(minutes * 60) };
  return {
    ...agent,
    name: agent.name.trim(),
    description: agent.description?.trim() || null,
    model: agent.model || null,
    schedule: isScheduled ? { ...schedule, cron: schedule.cron.trim(), timezone: schedule.timezone.trim() } : null,
    alert: isOn ? { ...alert, ...numbers, metric: alert.metric.trim(), webhook: webhook.trim() || null } : null,
  };
}

/** The `value` and `onChange` of the field for each key of an object. */
const binder = (object, onChange) => (key) => ({
  value: object[key],
  onChange: (value) => onChange({ ...object, [key]: value }),
});

/** `fields` began as the `definitionFields` of a definition. The children are further actions. */
export function DefinitionForm({ fields, onChange, isNew, hasWebhook, onSave, children }) {
  const choices = useData(() => Promise.all([getAll("/tools"), get("/agent-builder/models")]), []);
  const [webhook, setWebhook] = useState(""); // a secret, so it is no part of the draft
  const bind = binder(fields, onChange);

  function show([catalogue, models]) {
    const names = new Set([...models.items, ...(fields.model ? [fields.model] : [])]);
    const options = [["", `The default${models.items.length ? ` (${models.items[0]})` : ""}`], ...[...names].map((it) => [it, it])];
    return html`<${Form} class="stack loose" onSubmit=${() => onSave(definitionOf(fields, webhook))}
      actions=${html`<${Submit}>Save<//>${children}`}>
      <div class="stack">
        <div class="pair">
          <${TextField} label="Name" hint="What clients call it. Up to 64 letters, digits, dots, hyphens and underscores."
            required readonly=${!isNew} autocapitalize="off" maxlength="64" ...${bind("name")} />
          <${SelectField} label="Model" options=${options} ...${bind("model")} />
        </div>
        <${TextField} label="Description" ...${bind("description")} />
        <${TextField} label="Instructions" rows="6" ...${bind("system_prompt")} />
      </div>
      <${Section} title="Tools"><${ToolBrowser} catalogue=${catalogue} ...${bind("tools")} /><//>
      <${Section} title="Unattended">
        <${ScheduleFields} ...${bind("schedule")} />
        <${AlertFields} ...${bind("alert")}>
          <${TextField} label="Webhook" type="url" autocomplete="off" value=${webhook} onChange=${setWebhook}
            placeholder=${hasWebhook ? "Stored, and hidden" : "https://"} />
        <//>
        ${fields.alert.isOn && !fields.schedule.isOn && html`<${UnscheduledAlert} />`}
        <${SelectField} label="Status" options=${Object.entries(STATUSES)} ...${bind("status")} />
      <//>
    <//>`;
  }

  return html`<${Loaded} from=${choices}>${show}<//>`;
}

/** A group of fields that applies only while its checkbox is ticked. */
const Optional = ({ label, children, ...check }) =>
  html`<div class="card stack"><${Check} ...${check}>${label}<//>${check.value && children}</div>`;

function ScheduleFields({ value: schedule, onChange }) {
  const bind = binder(schedule, onChange);
  const [cron, timezone] = [useDebounced(schedule.cron.trim(), 300), useDebounced(schedule.timezone.trim(), 300)];
  const { data } = useData(async () => cron && get("/agent-builder/schedule", { cron, timezone }), [cron, timezone]);
  const meaning = data?.label
    ? html`${data.label}. Next <${Time} at=${data.next_run} />.`
    : data?.problem || "Minute, hour, day, month and weekday.";
  return html`<${Optional} label="Run on a schedule" ...${bind("isOn")}>
    <div class="pair">
      <${TextField} label="Cron" hint=${meaning} required placeholder="*/15 * * * *" maxlength="200" ...${bind("cron")} />
      <${TextField} label="Time zone" required maxlength="200" ...${bind("timezone")} />
    </div>
    <${TextField} label="Input of each run" required ...${bind("prompt")} />
  <//>`;
}

/** The child is the webhook's field. */
function AlertFields({ value: alert, onChange, children }) {
  const bind = binder(alert, onChange);
  return html`<${Optional} label="Send an alert" ...${bind("isOn")}>
    <div class="pair thirds">
      <${TextField} label="When the number" required placeholder="error_rate" ...${bind("metric")} />
      <${SelectField} label="is" options=${Object.entries(OPERATORS)} ...${bind("operator")} />
      <${TextField} label="Threshold" required type="number" step="any" ...${bind("threshold")} />
    </div>
    <div class="pair thirds">
      ${children}
      <${SelectField} label="Format" options=${Object.entries(FORMATS)} ...${bind("format")} />
      <${TextField} label="Cooldown, in minutes" required type="number" min="0" step="any" ...${bind("minutes")} />
    </div>
  <//>`;
}
