// The form for a stored agent. Settings that it has no field for are kept unchanged.

import { h } from "../lib/dom.js";
import { form } from "../lib/states.js";
import { field, section } from "../lib/widgets.js";
import { toolBrowser } from "./tools.js";

const OPERATORS = { gt: "above", gte: "at least", lt: "below", lte: "at most", eq: "equal to", ne: "not equal to" };
const FORMATS = { json: "Plain JSON", slack: "Slack", discord: "Discord" };
const STATUSES = { active: "Active", draft: "Draft: its schedule does not run", paused: "Paused" };

export const localZone = () => Intl.DateTimeFormat().resolvedOptions().timeZone;

const text = (value, more) => h("input", { value, ...more });
const choice = (options, value) =>
  h(
    "select",
    { value },
    Object.entries(options).map(([value, label]) => h("option", { value }, label)),
  );

export function definitionForm({ agent, schedule_label, missing }, catalogue, { isNew, onSave, extra }) {
  const name = text(agent.name, { required: true, readonly: !isNew, autocapitalize: "off" });
  const description = text(agent.description);
  const prompt = h("textarea", { rows: 6, value: agent.system_prompt });
  const model = text(agent.model, { placeholder: "The pool's default", autocapitalize: "off" });
  const status = choice(STATUSES, isNew ? "active" : agent.status);
  const tools = toolBrowser(catalogue, agent.tools ?? []);
  const schedule = scheduleFields(agent.schedule, schedule_label);
  const alert = alertFields(agent.alert, Boolean(agent.alert) && !missing.includes("alert.webhook"));
  const save = () =>
    onSave({
      ...agent,
      name: name.value.trim(),
      status: status.value,
      description: description.value.trim() || null,
      system_prompt: prompt.value,
      model: model.value.trim() || null,
      tools: tools.chosen(),
      schedule: schedule.read(),
      alert: alert.read(),
    });
  return form(
    "form.stack.loose",
    save,
    h(
      ".stack",
      h(
        ".pair",
        field("Name", name, "What clients call it."),
        field("Model", model, "One of the manifest's model variants."),
      ),
      field("Description", description),
      field("Instructions", prompt),
    ),
    section("Tools", tools),
    section("Unattended", schedule.element, alert.element, field("Status", status)),
    h(".actions", h("button.button.primary", { type: "submit" }, "Save"), extra),
  );
}

/** A group of fields that applies only while its checkbox is ticked. */
function optional(label, isOn, read, ...fields) {
  const group = h("fieldset.stack", fields);
  const box = h("input", { type: "checkbox", checked: isOn, onchange: show });
  function show() {
    group.hidden = group.disabled = !box.checked;
  }
  show();
  return { element: h(".card.stack", h("label.check", box, label), group), read: () => (box.checked ? read() : null) };
}

function scheduleFields(stored, label) {
  const cron = text(stored?.cron, { required: true, placeholder: "*/15 * * * *" });
  const zone = text(stored?.timezone ?? localZone(), { required: true });
  const prompt = text(stored?.prompt, { required: true });
  const general = "Minute, hour, day, month and weekday.";
  const meaning = h("span", label ?? general);
  for (const box of [cron, zone]) box.addEventListener("input", () => (meaning.textContent = general));
  const read = () => ({ ...stored, cron: cron.value.trim(), timezone: zone.value.trim(), prompt: prompt.value });
  const times = h(".pair", field("Cron", cron, meaning), field("Time zone", zone));
  return optional("Run on a schedule", Boolean(stored), read, times, field("Input of each run", prompt));
}

function alertFields(stored, hasWebhook) {
  const metric = text(stored?.metric, { required: true, placeholder: "error_rate" });
  const operator = choice(OPERATORS, stored?.operator);
  const threshold = text(stored?.threshold, { required: true, type: "number", step: "any" });
  const webhook = text("", {
    type: "url",
    autocomplete: "off",
    placeholder: hasWebhook ? "Stored, and hidden" : "https://",
  });
  const format = choice(FORMATS, stored?.format);
  const read = () => ({
    ...stored,
    metric: metric.value.trim(),
    operator: operator.value,
    threshold: threshold.valueAsNumber,
    webhook: webhook.value.trim() || null,
    format: format.value,
  });
  const condition = h(
    ".pair.thirds",
    field("When the number", metric),
    field("is", operator),
    field("Threshold", threshold),
  );
  return optional(
    "Send an alert",
    Boolean(stored),
    read,
    condition,
    h(".pair", field("Webhook", webhook), field("Format", format)),
  );
}
