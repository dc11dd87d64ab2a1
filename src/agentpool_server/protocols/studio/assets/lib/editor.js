import { h } from "./dom.js";
import { asText, escapeInvisible } from "./format.js";
import { parse } from "./json.js";

/** A textarea for a value. Anything but a string is edited as JSON, and `read()` throws if that is invalid. */
export function editor(value, label) {
  const text = typeof value === "string" ? value : escapeInvisible(asText(value) ?? "");
  const rows = Math.min(Math.max(text.split("\n").length, 3), 16);
  const box = h("textarea.mono", { value: text, rows, spellcheck: "false", "aria-label": label });
  const untouched = box.value;
  box.isChanged = () => box.value !== untouched;
  box.read = () => {
    try {
      return typeof value === "string" ? box.value : parse(box.value);
    } catch (error) {
      throw new Error(`${label}: this is not JSON. ${error.message}`);
    }
  };
  return box;
}
