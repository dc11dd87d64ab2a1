import { interruptCards } from "../interrupts/cards.js";
import { at, get } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { client } from "../lib/format.js";
import { empty, loading } from "../lib/states.js";
import { heading, when } from "../lib/widgets.js";

export function inboxPage({ me, waiting, signal }) {
  const cards = interruptCards(me, (interrupt) => whoAsked(interrupt, me));
  const rest = h("div");
  waiting.watch(signal, () => {
    if (!waiting.items) return fill(rest, loading());
    cards.show(waiting.items);
    if (waiting.items.length) return fill(rest, waiting.hasMore && h("p.muted", "More appear as you answer these."));
    fill(rest, empty("Nothing is waiting", "When an agent needs an approval or an answer, it appears here at once."));
  });
  return h(".stack.narrow", heading("Inbox", "Approvals, questions and breakpoints, from every client."), cards, rest);
}

function whoAsked({ session_id, run_id, approver_role: role, expires_at }, me) {
  const line = h("p.meta", role && h("span", `For the role ${role}`), h("span", "Expires ", when(expires_at)));
  const runs = () => get("/runs", { session_id, status: "waiting" });
  const show = ([session, { items }]) => {
    const run = items.find((run) => run.run_id === run_id);
    line.prepend(
      h("span", `From ${session.user}`, run && ` through ${client(run.origin)}`),
      h("a.clipped", { href: at`#/chat/${session_id}` }, session.title ?? "Session"),
      h("a", { href: at`#/runs/${run_id}` }, "Run"),
    );
  };
  // Whoever answers for a role may see nothing else of the session, and the card is whole without it.
  if (me.isAdmin || !me.roles.includes(role))
    Promise.all([get(at`/sessions/${session_id}`), runs()]).then(show, () => {});
  return line;
}
