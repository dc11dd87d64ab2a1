// The page for drafting a new agent from a description, or editing a stored agent.

import { definitionForm, localZone } from "../agents/definition.js";
import { get, getAll, post, send, url } from "../lib/api.js";
import { openDialog } from "../lib/dialog.js";
import { fill, h } from "../lib/dom.js";
import { form, toast } from "../lib/states.js";
import { button, field, heading } from "../lib/widgets.js";

const EXAMPLE = "Monitor payment errors and alert me if the error rate exceeds 5%";

export async function newAgentPage(_, name) {
  const catalogue = await getAll("/tools");
  return h(".stack.narrow", name ? await editView(name, catalogue) : createView(catalogue));
}

function onSaved({ agent }) {
  toast("Saved");
  location.hash = url`#/agents/${agent.name}`;
}

function createView(catalogue) {
  const element = h(".stack");
  const description = h("textarea", { rows: 4, required: true, placeholder: EXAMPLE });
  const describe = () =>
    fill(element, heading("New agent", "Say what it should do. Nothing is saved until you confirm."), descriptionForm);
  const review = (draft) => {
    const options = {
      isNew: true,
      onSave: async (agent) => onSaved(await post("/agents", agent)),
      extra: button("Back", describe),
    };
    fill(
      element,
      heading("Review the draft", "Once it is saved, every client can reach it."),
      definitionForm(draft, catalogue, options),
    );
    element.querySelector("input").focus();
  };
  const descriptionForm = form(
    "form.stack",
    async () => review(await post("/agent-builder/parse", { description: description.value, timezone: localZone() })),
    field("What should it do?", description),
    h(
      ".actions",
      h("button.button.primary", { type: "submit" }, "Draft it"),
      button("Start from nothing", () => review({ agent: {}, missing: [] })),
    ),
  );
  return describe();
}

async function editView(name, catalogue) {
  const remove = () =>
    openDialog(
      `Delete ${name}?`,
      h("p", "No client will reach it any more. Its sessions stay."),
      "Delete",
      async () => {
        await send("DELETE", url`/agents/${name}`);
        location.hash = "#/agents";
      },
    );
  const onSave = async (agent) => onSaved(await send("PUT", url`/agents/${name}`, agent));
  const stored = await get(url`/agents/${name}/definition`);
  return [
    heading(`Edit ${name}`),
    definitionForm(stored, catalogue, { onSave, extra: button("Delete", remove, "danger") }),
  ];
}
