// Describe an agent, review the draft and save it; or change one that is stored.

import { definitionForm, localZone } from "../agents/definition.js";
import { all, at, get, post, send } from "../lib/api.js";
import { ask } from "../lib/dialog.js";
import { fill, h } from "../lib/dom.js";
import { form, toast } from "../lib/states.js";
import { button, field, heading } from "../lib/widgets.js";

const EXAMPLE = "Monitor payment errors and alert me if the error rate exceeds 5%";

export async function newAgentPage(_, name) {
  const catalogue = await all("/tools");
  return h(".stack.narrow", name ? await editing(name, catalogue) : creating(catalogue));
}

function saved({ agent }) {
  toast("Saved");
  location.hash = at`#/agents/${agent.name}`;
}

function creating(catalogue) {
  const element = h(".stack");
  const wish = h("textarea", { rows: 4, required: true, placeholder: EXAMPLE });
  const describe = () =>
    fill(element, heading("New agent", "Say what it should do. Nothing is saved until you confirm."), asking);
  const review = (draft) => {
    const options = {
      isNew: true,
      onSave: async (agent) => saved(await post("/agents", agent)),
      extra: button("Back", describe),
    };
    fill(
      element,
      heading("Review the draft", "Once it is saved, every client can reach it."),
      definitionForm(draft, catalogue, options),
    );
    element.querySelector("input").focus();
  };
  const asking = form(
    "form.stack",
    async () => review(await post("/agent-builder/parse", { description: wish.value, timezone: localZone() })),
    field("What should it do?", wish),
    h(
      ".actions",
      h("button.button.primary", { type: "submit" }, "Draft it"),
      button("Start from nothing", () => review({ agent: {}, missing: [] })),
    ),
  );
  return describe();
}

async function editing(name, catalogue) {
  const remove = () =>
    ask(`Delete ${name}?`, h("p", "No client will reach it any more. Its sessions stay."), "Delete", async () => {
      await send("DELETE", at`/agents/${name}`);
      location.hash = "#/agents";
    });
  const onSave = async (agent) => saved(await send("PUT", at`/agents/${name}`, agent));
  const stored = await get(at`/agents/${name}/definition`);
  return [
    heading(`Edit ${name}`),
    definitionForm(stored, catalogue, { onSave, extra: button("Delete", remove, "danger") }),
  ];
}
