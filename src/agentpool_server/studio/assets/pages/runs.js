import { all, at, get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { between, client, duration, NONE, words } from "../lib/format.js";
import { pagedTable } from "../lib/paged.js";
import { empty, loaded } from "../lib/states.js";
import { badge, button, heading, when } from "../lib/widgets.js";

const STATUSES = ["queued", "running", "waiting", "completed", "failed", "cancelled"];
const COLUMNS = {
  Input: (run) => h("a.clipped", { href: at`#/runs/${run.run_id}` }, run.prompt.slice(0, 200) || "No text"),
  Agent: (run) => run.agent,
  Status: (run) => badge(run.status),
  Through: (run) => client(run.origin),
  Started: (run) => when(run.started_at),
  Duration: (run) => duration(between(run.started_at, run.ended_at)),
  Tokens: ({ usage }) => (usage.requests ? (usage.input_tokens + usage.output_tokens).toLocaleString("en") : NONE),
};

export async function runsPage() {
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
    (await all("/agents")).map(({ name }) => name),
    String,
  );
  const status = filter("Status", "Any status", STATUSES, words);
  const list = loaded(async () => {
    const query = { agent: agent.value, status: status.value };
    const page = await get("/runs", query);
    if (page.items.length) return pagedTable(COLUMNS, page, "/runs", query);
    if (query.agent || query.status) return empty("No run matches");
    return empty(
      "No runs yet",
      "Runs from every client appear here.",
      h("a.button.primary", { href: "#/chat" }, "Start a chat"),
    );
  });
  return [heading("Runs", "What has happened, the newest first.", agent, status, button("Refresh", list.reload)), list];
}
