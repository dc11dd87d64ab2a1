// The message input. Files are attached with the button, by pasting or by dropping.

import { fill, h } from "../lib/dom.js";
import { icon } from "../lib/icons.js";
import { form, toast } from "../lib/states.js";
import { iconButton } from "../lib/widgets.js";

const drafts = new Map();

/** An element with `setRunning(bool)`. The draft is kept, also across pages, until `onSend` succeeds. */
export function composer({ draft, picker, onSend, onStop }) {
  let files = [];
  const chips = h(".chips");
  const box = h("textarea", {
    rows: 1,
    placeholder: "Write a message",
    "aria-label": "Message",
    value: drafts.get(draft),
  });
  const chooser = h("input", { type: "file", multiple: true, hidden: true, onchange: () => attach(chooser.files) });
  const stop = iconButton("stop", "Stop", onStop);

  function setFiles(kept) {
    files = kept;
    const remove = (file) =>
      iconButton("close", `Remove ${file.name}`, () => setFiles(files.filter((it) => it !== file)));
    fill(
      chips,
      files.map((file) => h(".chip", file.name, remove(file))),
    );
  }

  async function attach(chosen) {
    try {
      const read = await Promise.all([...chosen].map(upload));
      setFiles([...files, ...read]);
    } catch {
      toast("That file cannot be read.", "bad");
    }
    chooser.value = "";
  }

  async function submit() {
    const [text, sent] = [box.value, files];
    if (!text.trim() && !sent.length) return;
    await onSend(text, sent);
    if (box.value.startsWith(text)) box.value = box.value.slice(text.length);
    drafts.set(draft, box.value);
    setFiles(files.filter((file) => !sent.includes(file)));
  }

  const send = h("button.icon-button.primary", { type: "submit", "aria-label": "Send", title: "Send" }, icon("send"));
  const bar = h(
    ".bar",
    iconButton("attach", "Attach files", () => chooser.click()),
    picker,
    stop,
    send,
  );
  const element = form("form.composer", submit, chips, box, chooser, bar);

  box.addEventListener("input", () => drafts.set(draft, box.value));
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
    event.preventDefault();
    element.requestSubmit();
  });
  const takeFiles = (event, { files }) => files.length && (event.preventDefault(), attach(files));
  box.addEventListener("paste", (event) => takeFiles(event, event.clipboardData));
  element.addEventListener("drop", (event) => takeFiles(event, event.dataTransfer));
  element.addEventListener("dragover", (event) => event.preventDefault());
  if (!matchMedia("(pointer: coarse)").matches) requestAnimationFrame(() => box.focus());

  element.setRunning = (isRunning) => (stop.hidden = !isRunning);
  element.setRunning(false);
  return element;
}

function upload(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onerror: reject });
    const type = file.type || "application/octet-stream";
    reader.onload = () => resolve({ name: file.name, media_type: type, data: reader.result.split(",")[1] ?? "" });
    reader.readAsDataURL(file);
  });
}
