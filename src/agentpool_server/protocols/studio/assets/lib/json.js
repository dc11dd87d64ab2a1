// Parses JSON without rounding long integers. An approval must show, and send back, the exact id that the model gave.

const exact = (_, value, context) =>
  typeof value === "number" && /^-?\d{16,}$/.test(context?.source) && !Number.isSafeInteger(value)
    ? JSON.rawJSON(context.source)
    : value;

export const parse = (text) => JSON.parse(text, /[\s:,[-]\d{16}/.test(text) ? exact : undefined);

export const isSame = (one, other) => JSON.stringify(one) === JSON.stringify(other);
