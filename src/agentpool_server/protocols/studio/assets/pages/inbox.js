import { InterruptCards } from "../interrupts/cards.js";
import { ApprovalContext, Decisions } from "../interrupts/context.js";
import { Grants } from "../interrupts/grants.js";
import { get, url } from "../lib/api.js";
import { useData, usePages } from "../lib/data.js";
import { client } from "../lib/format.js";
import { html, useApp, useEffect, useUpdates } from "../lib/preact.js";
import { Empty, Loaded, Loading } from "../lib/states.js";
import { Heading, Paged, Tabs, Time } from "../lib/widgets.js";

const VIEWS = { Waiting: AllInterrupts, Decided: AllDecisions, Grants };
const LINKS = { Waiting: "#/inbox", Decided: "#/inbox?view=decided", Grants: "#/inbox?view=grants" };

export function InboxPage({ id, query }) {
  const view = Object.keys(VIEWS).find((name) => name.toLowerCase() === query.view) ?? "Waiting";
  return html`<div class="stack narrow">
    <${Heading} title="Inbox" about="Approvals, questions, sign-ins and breakpoints, from every client.">
      ${id && html`<a class="button" href="#/inbox">See all</a>`}
    <//>
    ${id ? html`<${OneInterrupt} id=${id} />` : html`<${Tabs} links=${LINKS} current=${view} /><${VIEWS[view]} />`}
  </div>`;
}

function AllInterrupts() {
  const { items, hasMore } = useUpdates(useApp().interrupts);
  if (!items) return html`<${Loading} />`;
  if (!items.length)
    return html`<${Empty} title="Nothing is waiting"
      about="When an agent needs an approval or an answer, it appears here at once." />`;
  return html`<${InterruptCards} interrupts=${items} About=${Requester} More=${ApprovalContext} />
    ${hasMore && html`<p class="muted">More appear as you answer these.</p>`}`;
}

function AllDecisions() {
  const decided = usePages("/interrupts", { status: "closed", kind: "approval" }, { poll: true });
  const empty = html`<${Empty} title="Nothing has been decided yet" about="Approvals appear here once they have closed." />`;
  return html`<${Paged} pages=${decided} empty=${empty}>${(items) => html`<${Decisions} interrupts=${items} />`}<//>`;
}

const OpenContext = ({ interrupt }) => html`<${ApprovalContext} interrupt=${interrupt} isOpen />`;

/** The page that a notice links to. Once the interrupt has closed, it shows how. */
function OneInterrupt({ id }) {
  const { items, hasMore } = useUpdates(useApp().interrupts);
  const interrupt = useData(() => get(url`/interrupts/${id}`), [id], { poll: hasMore });
  const isListed = items?.some((it) => it.id === id);
  useEffect(() => void (isListed === false && interrupt.reload()), [isListed]);
  return html`<${Loaded} from=${interrupt}>
    ${(it) => html`<${InterruptCards} interrupts=${[it]} About=${Requester} More=${OpenContext} />`}
  <//>`;
}

function Requester({ interrupt: { session_id, run_id, status, requested_by, approver_role: role, expires_at } }) {
  const { me } = useApp();
  // Someone who answers for a role may not be allowed to see the session, and the card works without it.
  const read = async () =>
    (me.isAdmin || !me.roles.includes(role)) &&
    Promise.all([get(url`/sessions/${session_id}`), get("/runs", { session_id, status: "waiting" })]);
  const [session, runs] = useData(read, [run_id]).data || [];
  const run = runs?.items.find((run) => run.run_id === run_id);
  return html`<p class="meta">
    <span>From ${requested_by}${run && ` through ${client(run.origin)}`}</span>
    ${session &&
    html`<a class="clipped" href=${url`#/chat/${session_id}`}>${session.title ?? "Session"}</a>
      <a href=${url`#/runs/${run_id}`}>Run</a>`}
    ${role && html`<span>For the role ${role}</span>`}
    ${status === "open" && html`<span>Expires <${Time} at=${expires_at} /></span>`}
  </p>`;
}
