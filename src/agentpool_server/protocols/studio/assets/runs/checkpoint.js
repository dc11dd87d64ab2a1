// The panel of one checkpoint, where its input and state can be read, edited while paused, or used for a re-run.

import { h } from "../lib/dom.js";
import { editor } from "../lib/editor.js";
import { errorNotice, form, toast } from "../lib/states.js";
import { button, code, field, labelled } from "../lib/widgets.js";

const same = (one, other) => JSON.stringify(one) === JSON.stringify(other);

export function checkpointPanel({ path, step, status, input, state, output, error, can_rerun }, run, me, actions) {
  const isPaused = status === "paused";
  const canRerun = Boolean(run.ended_at) && can_rerun;
  const isEditable = me.isAdmin && (isPaused || canRerun);
  // A class agent's or LangGraph's input is its state.
  const hasState = Object.keys(state).length > 0;
  const parts = { ...(!(hasState && same(input, state)) && { Input: input ?? "" }), ...(hasState && { State: state }) };
  const boxes = Object.fromEntries(
    isEditable ? Object.entries(parts).map(([name, value]) => [name, editor(value, name)]) : [],
  );

  function change() {
    const changed = { path };
    if (boxes.Input?.isChanged()) changed.input = boxes.Input.read();
    if (boxes.State?.isChanged()) {
      const edited = boxes.State.read();
      if (edited?.constructor !== Object) throw new Error("State: this must be a JSON object.");
      const removed = Object.keys(state).find((key) => !Object.hasOwn(edited, key));
      if (removed) throw new Error(`State: ${removed} can be changed, but not removed.`);
      changed.state = Object.fromEntries(Object.entries(edited).filter(([key, value]) => !same(value, state[key])));
    }
    return changed;
  }

  const apply = () => Object.keys(change()).length > 1 && actions.apply(change());
  const resume = async (isOneStep) => (await apply(), actions.resume(isOneStep));
  async function save() {
    const saved = await apply();
    toast(saved ? "Saved" : "Nothing was changed");
    if (saved) actions.showSaved(saved);
  }
  const submit = (label) => h("button.button.primary", { type: "submit" }, label);
  const controls = isPaused
    ? me.can_approve && [
        submit("Continue"),
        button("Step", () => resume(true)),
        isEditable && button("Save changes", save),
      ]
    : canRerun && [submit(path ? "Re-run from here" : "Re-run"), h("span.hint", "In a fork. This run stays as it is.")];

  return form(
    "form.card.stack",
    () => (isPaused ? resume(false) : actions.rerun(change())),
    h("h2", isPaused ? "Paused before " : "", path ? h("code", step) : isPaused ? "the run" : "The whole run"),
    Object.entries(parts).map(([name, value]) => (isEditable ? field(name, boxes[name]) : labelled(name, code(value)))),
    output !== null && labelled("Output", code(output)),
    error && errorNotice(error.message),
    h(".actions", controls),
  );
}
