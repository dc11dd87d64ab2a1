// JSON whose long integers keep their digits. An approval must show, and send back, the very id that the model gave.

const exact = (_, value, context) =>
  typeof value === "number" && /^-?\d{16,}$/.test(context?.source) && !Number.isSafeInteger(value)
    ? JSON.rawJSON(context.source)
    : value;

export const parse = (text) => JSON.parse(text, /[\s:,[-]\d{16}/.test(text) ? exact : undefined);
