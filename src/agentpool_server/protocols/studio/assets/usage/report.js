// What a usage report can measure and be grouped by, and the days that it covers. The ledger's days are in UTC.

import { cost, dollars, number } from "../lib/format.js";

const DAY = 86_400_000;
const MAX_BARS = 92;
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const DATE = new Intl.DateTimeFormat("en", { month: "short", day: "numeric", timeZone: "UTC" });
const DATE_WITH_YEAR = new Intl.DateTimeFormat("en", { dateStyle: "medium", timeZone: "UTC" });

export const GROUPS = ["model", "agent", "user", "key"];

/** `of` reads the measure from an item of `GET /usage`, `show` formats it, and `tick` does so for an axis. */
export const MEASURES = {
  spend: { of: (it) => it.cost, show: dollars, tick: dollars },
  tokens: { of: (it) => it.input_tokens + it.output_tokens, show: number, tick: COMPACT.format },
  requests: { of: (it) => it.requests, show: number, tick: COMPACT.format },
};

/** The spend of an item of `GET /usage`. Without any price it is unknown, and not free. */
export const spend = ({ requests, unpriced_requests, cost: known }) =>
  cost({ requests, cost: unpriced_requests === requests ? null : known });

export const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);

/** Days are counted from 1970. NaN for text that is no date since then, such as one that is still being typed. */
const dayNumber = (date) => (/^(19[7-9]|2\d\d)\d-\d\d-\d\d$/.test(date) ? Date.parse(date) / DAY : NaN);
const dateOf = (day) => new Date(day * DAY).toJSON().slice(0, 10);

/** The days from `first` to `last`, both included. */
export class DayRange {
  constructor(first, last) {
    Object.assign(this, { first, last, from: dateOf(first), to: dateOf(last) });
  }

  /** Without dates, it is the last 30 days. */
  static between(from, to) {
    const last = dayNumber(to) || Math.floor(Date.now() / DAY);
    return new DayRange(dayNumber(from) || last - 29, last);
  }

  /** The ranges that one click chooses, by label. */
  static presets() {
    const today = Math.floor(Date.now() / DAY);
    const last = (days) => new DayRange(today - days + 1, today);
    const month = last(new Date().getUTCDate());
    return { Today: last(1), "Last 7 days": last(7), "Last 30 days": last(30), "This month": month, "Last 90 days": last(90) };
  }

  get length() {
    return this.last - this.first + 1;
  }

  get query() {
    return { since: this.from, until: dateOf(this.last + 1) };
  }

  get label() {
    const isThisYear = [this.from, this.to].every((date) => date.startsWith(new Date().getUTCFullYear()));
    return (isThisYear ? DATE : DATE_WITH_YEAR).formatRange(this.first * DAY, this.last * DAY);
  }

  includes(date) {
    return this.from <= date && date <= this.to;
  }

  /** A range for each bar of a chart: single days, or as many as keep the bars readable. */
  split() {
    const size = Math.ceil(this.length / MAX_BARS);
    return Array.from({ length: Math.ceil(this.length / size) }, (_, index) => {
      const first = this.first + index * size;
      return new DayRange(first, Math.min(first + size - 1, this.last));
    });
  }
}
