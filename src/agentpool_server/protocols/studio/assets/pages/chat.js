import { SessionList, titleOf } from "../chat/sessions.js";
import { NewChat, OpenChat } from "../chat/pane.js";
import { navigate } from "../lib/address.js";
import { get, getAll, send, url } from "../lib/api.js";
import { useData, usePages } from "../lib/data.js";
import { Dialog, TextField } from "../lib/forms.js";
import { html, useMemo, useState } from "../lib/preact.js";
import { Empty, Loaded } from "../lib/states.js";
import { IconButton } from "../lib/widgets.js";

export function ChatPage({ id, query: { q: phrase, hit, agent } }) {
  const [isBrowsing, setBrowsing] = useState(false);
  const agents = useData(() => getAll("/agents"), []);
  const sessions = usePages("/sessions", { q: phrase, limit: 40 }, { poll: !phrase });
  const open = useData(async () => id && get(url`/sessions/${id}`), [id], { poll: Boolean(id) });
  // A session that is deleted while it is open stays on the page, with a notice.
  const last = useMemo(() => ({}), [id]);
  const session = (last.session = open.data ?? last.session);
  const isDeleted = Boolean(session) && open.error?.status === 404;
  const reload = () => Promise.all([open.reload(), sessions.reload(), agents.reload()]);

  function showPane(agents) {
    if (session)
      return html`<${OpenChat} key=${session.id} session=${session} isDeleted=${isDeleted} agents=${agents}
        search=${{ phrase, hit }} onActivity=${reload} />`;
    if (id) return html`<div class="column opening"><${Loaded} from=${open}>${() => null}<//></div>`;
    if (agents.length) return html`<${NewChat} key=${agent} agents=${agents} wanted=${agent} />`;
    return html`<${Empty} title="There is no agent to talk to" about="Your credential may use none of this pool's agents." />`;
  }

  return html`<div class=${isBrowsing ? "chat browsing" : "chat"}>
    <header class="bar">
      <${IconButton} icon="list" label="Sessions" aria-expanded=${isBrowsing} onClick=${() => setBrowsing(!isBrowsing)} />
      <h1 class="clipped">${session ? titleOf(session) : id ? "Chat" : "New chat"}</h1>
      ${session && !session.parent_id && !isDeleted &&
      html`<${SessionActions} key=${session.id} session=${session} onChange=${reload} />`}
    </header>
    <${SessionList} sessions=${sessions} open=${open.data} phrase=${phrase} onOpen=${() => setBrowsing(false)} />
    <div class="pane"><${Loaded} from=${agents}>${showPane}<//></div>
  </div>`;
}

function SessionActions({ session, onChange }) {
  const [dialog, setDialog] = useState(null);
  const [title, setTitle] = useState("");
  const [path, close] = [url`/sessions/${session.id}`, () => setDialog(null)];

  async function rename() {
    if (!title.trim()) throw new Error("Give it a title.");
    await send("PATCH", path, { title });
    await onChange();
  }

  async function remove() {
    await send("DELETE", path);
    addEventListener("hashchange", () => setTimeout(onChange), { once: true });
    navigate(location.hash.replace(/^#\/chat\/[^?]*/, "#/chat"), { replace: true });
  }

  return html`<${IconButton} icon="edit" label="Rename" onClick=${() => (setTitle(titleOf(session)), setDialog("rename"))} />
    <${IconButton} icon="trash" label="Delete" onClick=${() => setDialog("delete")} />
    ${dialog === "rename" &&
    html`<${Dialog} title="Rename this session" action="Rename" onSubmit=${rename} onClose=${close}>
      <${TextField} label="Title" value=${title} onChange=${setTitle} />
    <//>`}
    ${dialog === "delete" &&
    html`<${Dialog} title="Delete this session?" action="Delete" onSubmit=${remove} onClose=${close}>
      <p>Its messages and runs go too, for every client.</p>
    <//>`}`;
}
