import { graphView } from "../graph/drawing.js";
import { interruptCards } from "../interrupts/cards.js";
import { get, getAll, post, url } from "../lib/api.js";
import { coalesced, fill, h } from "../lib/dom.js";
import { client, dollars, duration, NONE, secondsBetween } from "../lib/format.js";
import { markdown } from "../lib/markdown.js";
import { errorNotice, toast } from "../lib/states.js";
import { follow } from "../lib/stream.js";
import { badge, button, code, factList, heading, labelled, relativeTime, section, tabs } from "../lib/widgets.js";
import { debuggerView } from "../runs/debugger.js";
import { timeline } from "../runs/timeline.js";

export async function runPage({ me, interrupts, signal }, runId, isDebugging) {
  const read = () => Promise.all([get(url`/runs/${runId}/timeline`), getAll(url`/runs/${runId}/checkpoints`)]);
  const [first, agents] = await Promise.all([read(), getAll("/agents")]);
  const { agent, ended_at } = first[0].run;
  const outline = agents.some(({ name }) => name === agent) && (await get(url`/agents/${agent}/graph`));
  const body = isDebugging ? await debuggerView(runId, outline, me) : overview(outline);
  const [head, cards] = [h(".stack"), interruptCards(me)];

  function show([{ run, rerun_of, spans }, checkpoints]) {
    const state = JSON.stringify([run.status, run.usage]);
    if (head.dataset.state !== state) fill(head, summary(run, rerun_of)).dataset.state = state;
    body.show(run, checkpoints, spans);
  }

  show(first);
  const isShown = ({ run_id, kind }) => run_id === runId && !(isDebugging && kind === "breakpoint");
  interrupts.watch(signal, () => cards.show(interrupts.items?.filter(isShown) ?? []));
  if (!ended_at) {
    const report = (error) => error.status === 0 || toast(error.message, "bad");
    const refresh = coalesced(() => read().then(show, report), 200);
    const onEvent = ({ type }) => {
      if (!type.endsWith("_delta")) refresh();
      return ["run_completed", "run_failed", "run_cancelled"].includes(type);
    };
    follow(url`/runs/${runId}/events`, { signal, onEvent }).catch(report);
  }
  const views = { Timeline: url`#/runs/${runId}`, Debugger: url`#/runs/${runId}/debug` };
  return [head, cards, tabs(views, isDebugging ? "Debugger" : "Timeline"), body];
}

function summary(run, original) {
  const { usage, agent } = run;
  return [
    heading(
      ["Run of ", h("a", { href: url`#/agents/${agent}` }, agent), badge(run.status)],
      [
        h("code", run.run_id),
        original && [" repeats ", h("a", { href: url`#/runs/${original}/debug` }, "the original run")],
      ],
      h("a.button", { href: url`#/chat/${run.session_id}` }, "Open the session"),
      !run.ended_at && button("Stop", () => post(url`/runs/${run.run_id}/cancel`), "danger"),
    ),
    factList({
      Started: relativeTime(run.started_at),
      Duration: duration(secondsBetween(run.started_at, run.ended_at)),
      Through: client(run.origin),
      Tokens: usage.requests ? `${usage.input_tokens} in, ${usage.output_tokens} out` : NONE,
      Cost: dollars(usage.cost),
    }),
    run.status === "failed" && errorNotice(run.error.message),
  ];
}

function overview(outline) {
  const [graph, spans, exchange] = [outline && graphView(outline), timeline(), h(".pair")];
  const element = h(".run.stack.loose", graph, section("Timeline", spans), exchange);
  element.show = (run, checkpoints, latestSpans) => {
    if (graph) graph.showStatuses(checkpoints);
    spans.show(run, latestSpans);
    if (exchange.dataset.status === run.status) return;
    const output =
      typeof run.output === "string" ? h(".card", markdown(run.output)) : run.output !== null && code(run.output);
    fill(exchange, labelled("Input", code(checkpoints[0].input)), output && labelled("Output", output)).dataset.status =
      run.status;
  };
  return element;
}
