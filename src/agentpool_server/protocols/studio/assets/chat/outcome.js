// The footer of a turn: its status or rating controls, and its duration, tokens and cost.

import { url } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { client, dollars, duration, secondsBetween, tokens } from "../lib/format.js";
import { errorNotice } from "../lib/states.js";
import { badge } from "../lib/widgets.js";

export function outcome(run, ratings) {
  const { status, usage, ended_at: ended } = run;
  const figures = [
    run.agent,
    run.origin && run.origin !== "rest" && `through ${client(run.origin)}`,
    ended && run.started_at && duration(secondsBetween(run.started_at, ended)),
    ended && usage.requests > 0 && tokens(usage),
    ended && usage.cost && dollars(usage.cost),
  ];
  return [
    status === "failed" && errorNotice(run.error.message),
    h(
      ".meta",
      status === "completed" ? ratings.controls(run) : badge(status, status === "cancelled" ? "Stopped" : undefined),
      h("a", { href: url`#/runs/${run.run_id}`, title: "See the run" }, figures.filter(Boolean).join(" · ")),
    ),
  ];
}
