// The filters of a list, which live in the address.

import { changeQuery } from "./address.js";

/** The props of a field that edits `name` in the query. */
export const filter = (name, value) => ({ value, onChange: (value) => changeQuery({ [name]: value }) });

/** The start of the day that is `days` after a date, in the browser's time zone. Null for no date. */
export function midnight(date, days) {
  const time = new Date(`${date}T00:00`);
  time.setDate(time.getDate() + days);
  return time.getFullYear() >= 1970 && time.getFullYear() < 9999 ? time.toJSON() : null;
}
