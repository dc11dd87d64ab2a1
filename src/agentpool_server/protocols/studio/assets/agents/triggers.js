import { post, send, url } from "../lib/api.js";
import { openDialog } from "../lib/dialog.js";
import { h } from "../lib/dom.js";
import { humanize } from "../lib/format.js";
import { badge, button, field, relativeTime } from "../lib/widgets.js";

export function triggers({ name, status }, states, reload) {
  if (!states) return h("p.muted", "They are for its owner and for admins.");
  const isTimed = states.some(({ type }) => type === "time");
  const isPaused = states.some(({ paused }) => paused);

  function fire() {
    const input = h("textarea", { rows: 3, required: !isTimed });
    const hint = isTimed
      ? "Leave it empty for the schedule's own prompt."
      : "Its alerts are checked, as after any trigger.";
    openDialog(`Trigger ${name}`, field("Input", input, hint), "Run", async () => {
      const run = await post(url`/agents/${name}/trigger`, { input: input.value.trim() || null, wait: false });
      location.hash = url`#/runs/${run.run_id}`;
    });
  }

  async function toggle() {
    await post(url`/agents/${name}/${isPaused ? "resume" : "pause"}`);
    await reload();
  }

  async function activate() {
    await send("PATCH", url`/agents/${name}`, { status: "active" });
    location.reload();
  }

  return [
    states.length ? h("ul.rows", states.map(row)) : h("p.muted", "It has none, so it runs only when it is asked."),
    h(
      ".actions",
      button("Trigger now", fire),
      status === "draft"
        ? button("Activate", activate)
        : states.length > 0 && button(isPaused ? "Resume" : "Pause", toggle),
    ),
  ];
}

const row = ({ name, type, label, enabled, paused, stopped_because, next_run, skipped_at, skipped_because }) =>
  h(
    "li",
    h("code", name),
    h("span", label ?? humanize(type)),
    stopped_because ? badge("failed", "Stopped") : badge(!enabled ? "off" : paused ? "paused" : "active"),
    stopped_because && h("span", stopped_because),
    next_run && h("span.muted", "Next ", relativeTime(next_run)),
    skipped_at && !stopped_because && h("span.muted", "Skipped ", relativeTime(skipped_at), `: ${skipped_because}`),
  );
