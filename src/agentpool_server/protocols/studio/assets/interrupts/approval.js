import { diff } from "../lib/diff.js";
import { fill, h } from "../lib/dom.js";
import { editor } from "../lib/editor.js";
import { asText, revealed } from "../lib/format.js";
import { form } from "../lib/states.js";
import { button, code } from "../lib/widgets.js";

export function approval({ node, tool, message, arguments: given, preview }, answer) {
  const shown = () => (preview.length ? preview.map(diff) : code(revealed(asText(given))));
  const details = h(".stack", shown());
  const note = h("input", { placeholder: "Note or reason (optional)", "aria-label": "Note or reason" });
  const always = h("input", { type: "checkbox" });
  let box = null;

  const edit = button("Edit", () => {
    box = box ? null : editor(given, "Arguments");
    fill(details, box ?? shown());
    fill(edit, box ? "Undo edits" : "Edit");
    box?.focus();
  });
  const approve = () =>
    answer({
      approved: true,
      arguments: box?.isChanged() ? box.read() : null,
      note: note.value || null,
      for_session: always.checked,
    });
  // Enter in the note must not approve: it may well be the reason for a rejection.
  note.addEventListener("keydown", (event) => event.key === "Enter" && event.preventDefault());
  const actions = h(
    ".actions",
    h("button.button.primary", { type: "submit" }, "Approve"),
    button("Reject", () => answer({ approved: false, note: note.value || null }), "danger"),
    edit,
    h("label.check", always, "Allow for this session"),
  );
  return {
    title: tool ? [node, " wants to run ", h("code", tool)] : revealed(message),
    details,
    controls: form("form.stack", approve, note, actions),
  };
}
