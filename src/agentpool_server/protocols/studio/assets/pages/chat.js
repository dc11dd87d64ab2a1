import { composer } from "../chat/composer.js";
import { conversation } from "../chat/conversation.js";
import { sessionList } from "../chat/sessions.js";
import { get, getAll, post, send, url } from "../lib/api.js";
import { openDialog } from "../lib/dialog.js";
import { fill, h } from "../lib/dom.js";
import { parseInput } from "../lib/format.js";
import { emptyState } from "../lib/states.js";
import { field, iconButton } from "../lib/widgets.js";

export async function chatPage({ me, signal, query }, sessionId) {
  const [agents, session] = await Promise.all([getAll("/agents"), sessionId && get(url`/sessions/${sessionId}`)]);
  if (!agents.length)
    return emptyState("There is no agent to talk to", "Your credential may use none of this pool's agents.");
  const wanted = [query.get("agent"), session?.agent, me.default_agent].find((name) =>
    agents.some((it) => it.name === name),
  );
  const options = agents.map(({ name, display_name }) => h("option", { value: name }, display_name));
  const picker = h("select", { "aria-label": "Agent", value: wanted }, options);
  const sessions = sessionList(session?.id, me, signal);
  const onChange = () => (box.setRunning(Boolean(live.thread.active)), sessions.refresh());
  const live = session && conversation(session.id, { me, signal, onChange });

  const box = composer({
    draft: sessionId,
    picker,
    async onSend(text, files) {
      const body = { input: parseInput(text), files, session_id: session?.id, wait: false };
      const run = await post(url`/agents/${picker.value}/invoke`, body);
      if (live) live.sent();
      else if (!signal.aborted) location.hash = url`#/chat/${run.session_id}`;
    },
    onStop: () => live.thread.active && post(url`/runs/${live.thread.active.run_id}/cancel`),
  });

  const toggle = iconButton("list", "Sessions", () => (toggle.ariaExpanded = page.classList.toggle("browsing")));
  const title = h("h1.clipped", session ? (session.title ?? session.alias ?? "Untitled") : "New chat");
  const bar = h("header.bar", toggle, title, session && !session.parent_id && sessionActions(session, title, sessions));
  const page = h(".chat", bar, sessions, h(".talk", live?.element ?? welcome(agents, picker), h(".column", box)));
  sessions.addEventListener("click", (event) => event.target.closest("a") && page.classList.remove("browsing"));
  return page;
}

function welcome(agents, picker) {
  const element = h(".scroller.welcome");
  const show = () => {
    const { display_name, description } = agents.find(({ name }) => name === picker.value);
    fill(element, emptyState(`Talk to ${display_name}`, description));
  };
  picker.addEventListener("change", show);
  show();
  return element;
}

function sessionActions({ id }, title, sessions) {
  const rename = () => {
    const name = h("input", { value: title.textContent, required: true });
    openDialog("Rename this session", field("Title", name), "Rename", async () => {
      fill(title, (await send("PATCH", url`/sessions/${id}`, { title: name.value })).title);
      sessions.refresh();
    });
  };
  const remove = () =>
    openDialog(
      "Delete this session?",
      h("p", "Its messages and runs go too, for every client."),
      "Delete",
      async () => {
        await send("DELETE", url`/sessions/${id}`);
        location.hash = "#/chat";
      },
    );
  return [iconButton("edit", "Rename", rename), iconButton("trash", "Delete", remove)];
}
