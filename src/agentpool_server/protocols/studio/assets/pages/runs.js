import { get, getAll, url } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { client, duration, humanize, NONE, secondsBetween } from "../lib/format.js";
import { pagedTable, polledList } from "../lib/lists.js";
import { emptyState } from "../lib/states.js";
import { badge, button, heading, relativeTime } from "../lib/widgets.js";

const STATUSES = ["queued", "running", "waiting", "completed", "failed", "cancelled"];
const COLUMNS = {
  Input: (run) => h("a.clipped", { href: url`#/runs/${run.run_id}` }, run.prompt.slice(0, 200) || "No text"),
  Agent: (run) => run.agent,
  Status: (run) => badge(run.status),
  Through: (run) => client(run.origin),
  Started: (run) => relativeTime(run.started_at),
  Duration: (run) => duration(secondsBetween(run.started_at, run.ended_at)),
  Tokens: ({ usage }) => (usage.requests ? (usage.input_tokens + usage.output_tokens).toLocaleString("en") : NONE),
};

export async function runsPage({ signal }) {
  const filter = (label, any, values, name) =>
    h(
      "select",
      { "aria-label": label, onchange: () => list.reload() },
      h("option", { value: "" }, any),
      values.map((value) => h("option", { value }, name(value))),
    );
  const agent = filter(
    "Agent",
    "All agents",
    (await getAll("/agents")).map(({ name }) => name),
    String,
  );
  const status = filter("Status", "Any status", STATUSES, humanize);
  const query = () => ({ agent: agent.value, status: status.value });
  const render = (page) => {
    if (page.items.length) return pagedTable(COLUMNS, page, "/runs", query());
    if (agent.value || status.value) return emptyState("No run matches");
    return emptyState(
      "No runs yet",
      "Runs from every client appear here.",
      h("a.button.primary", { href: "#/chat" }, "Start a chat"),
    );
  };
  const list = polledList(() => get("/runs", query()), render, { signal });
  return [heading("Runs", "What has happened, the newest first.", agent, status, button("Refresh", list.reload)), list];
}
