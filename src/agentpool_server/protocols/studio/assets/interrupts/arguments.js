// A tool's arguments as a form that is made from its JSON Schema. A field that is not touched keeps its exact value.

import { escapeInvisible, humanize } from "../lib/format.js";
import { CodeField, editedValue, ignoreEnter, SelectField, TextField } from "../lib/forms.js";
import { html } from "../lib/preact.js";

const asJson = (value) => escapeInvisible(JSON.stringify(value, null, 2));

/** One field for each of the schema's properties, and for each argument that it does not name. */
export function argumentFields(schema, values) {
  const properties = schema?.properties ?? {};
  return [...new Set([...Object.keys(properties), ...Object.keys(values)])].map((name) => {
    const property = resolved(Object.hasOwn(properties, name) ? properties[name] : {}, schema);
    const value = Object.hasOwn(values, name) ? values[name] : undefined;
    const kind = kindOf(property, value);
    const isUnset = value === undefined || (value === null && kind !== "json");
    return {
      name,
      kind,
      property,
      label: escapeInvisible(humanize(name)),
      isRequired: Boolean(schema?.required?.includes(name)),
      text: isUnset ? "" : kind === "text" ? value : asJson(value),
    };
  });
}

/** The arguments with the `edits`, a Map of texts by name. Throws if a text is not of its field's type. */
export function withEdits(fields, values, edits) {
  const result = new Map(Object.entries(values));
  for (const { name, kind, label, isRequired, property, text: original } of fields) {
    const text = edits.get(name) ?? original;
    if (text === original) continue;
    if (kind === "text" && (text || isRequired)) result.set(name, text);
    else if (kind === "number" && text.trim() && !/^-?(0|[1-9]\d*)(\.\d+)?(e[+-]?\d+)?$/i.test(text.trim()))
      throw new Error(`${label}: this is not a number.`);
    else if (text.trim()) result.set(name, editedValue(text, null, label));
    else if (!isRequired) result.delete(name);
    else if (property.isNullable) result.set(name, null);
    else throw new Error(`${label}: this is required.`);
  }
  return Object.fromEntries(result);
}

export function ArgumentFields({ fields, edits, onChange }) {
  return fields.map(({ name, kind, property, label, isRequired, text }) => {
    const fallback = (property.default ?? null) !== null && `Default: ${JSON.stringify(property.default)}.`;
    const props = {
      key: name,
      label: isRequired ? label : `${label} (optional)`,
      hint: [property.description, fallback].filter(Boolean).join(" "),
      value: edits.get(name) ?? text,
      onChange: (text) => onChange(new Map(edits).set(name, text)),
    };
    if (kind === "json") return html`<${CodeField} ...${props} />`;
    if (kind === "text") return html`<${TextField} class="grows" rows="1" dir="auto" ...${props} />`;
    if (kind === "number") return html`<${TextField} onKeyDown=${ignoreEnter} ...${props} />`;
    const options = choicesOf(property).map((it) => [asJson(it), it === true ? "Yes" : it === false ? "No" : String(it)]);
    return html`<${SelectField} options=${isRequired && text ? options : [["", "Not set"], ...options]} ...${props} />`;
  });
}

const choicesOf = (property) => (property.enum ?? (property.type === "boolean" ? [true, false] : null))?.filter((it) => it !== null);

/** A value that does not fit a plain field is edited as JSON, and so is text with characters that must be escaped. */
function kindOf(property, value) {
  const isUnset = value === undefined || value === null;
  const isNumber = typeof value === "number" || JSON.isRawJSON?.(value);
  const choices = choicesOf(property);
  if (choices) return isUnset || choices.includes(value) ? "choice" : "json";
  if (["integer", "number"].includes(property.type)) return isUnset || isNumber ? "number" : "json";
  const isPlain = typeof value === "string" && escapeInvisible(value) === value && !value.includes("\r");
  return property.type === "string" && (isUnset || isPlain) ? "text" : "json";
}

/** A property without its `$ref`, and without null as an alternative. */
function resolved(property, schema) {
  const definitionOf = ({ $ref }) => (schema?.$defs ?? schema?.definitions)?.[$ref?.split("/").at(-1)];
  const types = Array.isArray(property.type) ? property.type.map((type) => ({ type })) : [];
  const alternatives = property.anyOf ?? property.oneOf ?? types;
  const others = alternatives.filter(({ type }) => type !== "null");
  const only = others.length === 1 ? others[0] : {};
  const isNullable = others.length < alternatives.length;
  return { ...definitionOf(property), ...definitionOf(only), ...property, ...only, isNullable };
}
