import { interruptCards } from "../interrupts/cards.js";
import { get, url } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { client } from "../lib/format.js";
import { emptyState, loading } from "../lib/states.js";
import { heading, relativeTime } from "../lib/widgets.js";

export function inboxPage({ me, interrupts, signal }) {
  const cards = interruptCards(me, (interrupt) => requesterLine(interrupt, me));
  const rest = h("div");
  interrupts.watch(signal, () => {
    if (!interrupts.items) return fill(rest, loading());
    cards.show(interrupts.items);
    if (interrupts.items.length)
      return fill(rest, interrupts.hasMore && h("p.muted", "More appear as you answer these."));
    fill(
      rest,
      emptyState("Nothing is waiting", "When an agent needs an approval or an answer, it appears here at once."),
    );
  });
  return h(".stack.narrow", heading("Inbox", "Approvals, questions and breakpoints, from every client."), cards, rest);
}

function requesterLine({ session_id, run_id, approver_role: role, expires_at }, me) {
  const line = h("p.meta", role && h("span", `For the role ${role}`), h("span", "Expires ", relativeTime(expires_at)));
  const runs = () => get("/runs", { session_id, status: "waiting" });
  const show = ([session, { items }]) => {
    const run = items.find((run) => run.run_id === run_id);
    line.prepend(
      h("span", `From ${session.user}`, run && ` through ${client(run.origin)}`),
      h("a.clipped", { href: url`#/chat/${session_id}` }, session.title ?? "Session"),
      h("a", { href: url`#/runs/${run_id}` }, "Run"),
    );
  };
  // Someone who answers for a role may not be allowed to see the session, and the card works without it.
  if (me.isAdmin || !me.roles.includes(role))
    Promise.all([get(url`/sessions/${session_id}`), runs()]).then(show, () => {});
  return line;
}
