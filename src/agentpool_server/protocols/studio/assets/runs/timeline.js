// A run's steps, model calls and tools on one time axis. A row opens to its input and output.

import { fill, h } from "../lib/dom.js";
import { dollars, duration, secondsBetween, tokens } from "../lib/format.js";
import { emptyState, errorNotice } from "../lib/states.js";
import { badge, code, disclosure, labelled, tag, toneOf } from "../lib/widgets.js";

const KINDS = { step: "Step", agent: "Delegate", model: "Model", tool: "Tool" };

/** An element with `show(run, spans)`. Rows are reused, so that they stay open and keep the focus. */
export function timeline() {
  const element = h(".timeline");
  const rows = new Map();
  element.show = (run, spans) => {
    const from = new Date(run.started_at ?? run.created_at).getTime();
    const until = Math.max(new Date(run.ended_at ?? Date.now()).getTime(), from + 1);
    const percentOf = (time) =>
      Math.min(Math.max(((time ? new Date(time) : until) - from) / (until - from), 0), 1) * 100;
    const wanted = inTreeOrder(spans).map(([span, depth]) => {
      if (!rows.has(span.id)) rows.set(span.id, row());
      return rows.get(span.id).show(span, depth, percentOf);
    });
    if (!wanted.length)
      return fill(element, emptyState(run.ended_at ? "No step, model or tool was called" : "Nothing has finished yet"));
    wanted.forEach(
      (row, index) => element.children[index] === row || element.insertBefore(row, element.children[index] ?? null),
    );
    while (element.children.length > wanted.length) element.lastChild.remove();
  };
  return element;
}

function inTreeOrder(spans) {
  const ids = new Set(spans.map(({ id }) => id));
  const children = Map.groupBy(spans, (span) => (ids.has(span.parent_id) ? span.parent_id : null));
  const walk = (id, depth) => (children.get(id) ?? []).flatMap((span) => [[span, depth], ...walk(span.id, depth + 1)]);
  return walk(null, 0);
}

function row() {
  let span;
  const [name, bar, figures] = [h(".name"), h("i"), h(".figures")];
  const element = disclosure("details.span", [name, h(".track", bar), figures], () => details(span));
  element.show = (next, depth, percentOf) => {
    const hasChanged = next.status !== span?.status;
    span = next;
    const { kind, status, usage, started_at: start, ended_at: end } = span;
    name.style.paddingLeft = `${Math.min(depth, 6) * 16}px`;
    fill(
      name,
      h("span.kind", KINDS[kind]),
      h("span.clipped", span.name),
      span.reused && tag("Reused"),
      status !== "completed" && badge(status),
    );
    Object.assign(bar.style, {
      left: `${Math.min(percentOf(start), 99)}%`,
      width: `${percentOf(end) - percentOf(start)}%`,
    });
    Object.assign(bar.dataset, { kind, tone: toneOf(status) });
    const used = usage?.requests > 0 && [tokens(usage), usage.cost && dollars(usage.cost)].filter(Boolean).join(" · ");
    fill(figures, h("span", used), h("span", !span.reused && duration(secondsBetween(start, end))));
    if (hasChanged) element.refresh();
    return element;
  };
  return element;
}

function details({ kind, agent, input, output, error, usage }) {
  const tokenCounts = usage?.requests > 0 && `${usage.input_tokens} tokens in, ${usage.output_tokens} out`;
  const modelOutput = kind === "model" &&
    output && [
      output.reasoning && labelled("Reasoning", code(output.reasoning)),
      output.text && labelled("Output", code(output.text)),
      output.tool_calls.length > 0 && labelled("Tool calls", code(output.tool_calls.map(({ id, ...call }) => call))),
    ];
  return [
    h("p.meta", h("span", `By ${agent}`), tokenCounts && h("span", tokenCounts)),
    error && errorNotice(error.message),
    h(
      ".pair",
      input !== null && labelled("Input", code(input)),
      h(".stack", modelOutput || (output !== null && labelled("Output", code(output)))),
    ),
  ];
}
