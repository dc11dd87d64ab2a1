import { GraphView } from "../graph/drawing.js";
import { InterruptCards } from "../interrupts/cards.js";
import { get, getAll, post, url } from "../lib/api.js";
import { Code } from "../lib/code.js";
import { coalesced, useData } from "../lib/data.js";
import { client, cost, duration, NONE, number, secondsBetween } from "../lib/format.js";
import { Markdown } from "../lib/markdown.js";
import { html, useAbortable, useApp, useUpdates } from "../lib/preact.js";
import { Loaded } from "../lib/states.js";
import { follow } from "../lib/stream.js";
import { Badge, Button, Facts, Heading, Labelled, Section, Tabs, Time } from "../lib/widgets.js";
import { Debugger } from "../runs/debugger.js";
import { Failure } from "../runs/failure.js";
import { ExternalAgentsNotice, Timeline } from "../runs/timeline.js";

export function RunPage({ id, tab }) {
  const { items: open } = useUpdates(useApp().interrupts);
  const path = url`/runs/${id}`;
  const read = () => Promise.all([get(`${path}/timeline`), getAll(`${path}/checkpoints`), get(`${path}/breakpoints`)]);
  const loaded = useData(read, [id]);
  const isUnfinished = loaded.data?.[0].run.ended_at === null;
  useAbortable(
    (signal) => {
      const refresh = coalesced(loaded.reload, 200);
      const onEvent = ({ type }) => {
        if (!type.endsWith("_delta")) refresh();
        return ["run_completed", "run_failed", "run_cancelled"].includes(type);
      };
      if (isUnfinished) follow(`${path}/events`, { signal, onEvent }).catch(refresh);
    },
    [isUnfinished],
  );

  const isDebugging = tab === "debug";
  const isShown = ({ run_id, kind }) => run_id === id && !(isDebugging && kind === "breakpoint");
  const views = { Timeline: url`#/runs/${id}`, Debugger: url`#/runs/${id}/debug` };
  const show = ([timeline, checkpoints, { breakpoints }]) =>
    html`<${Summary} run=${timeline.run} original=${timeline.rerun_of} />
      ${timeline.run.status === "failed" && html`<${Failure} of=${checkpoints[0]} />`}
      <${InterruptCards} interrupts=${open?.filter(isShown) ?? []} />
      <${Tabs} links=${views} current=${isDebugging ? "Debugger" : "Timeline"} />
      <div class="run stack loose">
        <${isDebugging ? Debugger : Overview} ...${timeline} checkpoints=${checkpoints} stored=${breakpoints}
          reload=${loaded.reload} />
      </div>`;
  return html`<${Loaded} from=${loaded}>${show}<//>`;
}

function Summary({ run, original }) {
  const { usage, agent } = run;
  const title = html`<span>Run of <a href=${url`#/agents/${agent}`}>${agent}</a></span><${Badge} status=${run.status} />`;
  const about = html`<code>${run.run_id}</code>
    ${original && html` repeats <a href=${url`#/runs/${original}/debug`}>the original run</a>`}`;
  const facts = {
    Started: html`<${Time} at=${run.started_at} />`,
    Duration: duration(secondsBetween(run.started_at, run.ended_at)),
    Through: client(run.origin),
    Tokens: usage.requests ? `${number(usage.input_tokens)} in, ${number(usage.output_tokens)} out` : NONE,
    Cost: cost(usage),
    ...(run.prompt_version && { "Prompt version": run.prompt_version }),
  };
  return html`<${Heading} title=${title} about=${about}>
      <a class="button" href=${url`#/chat/${run.session_id}`}>Open the session</a>
      ${!run.ended_at && html`<${Button} kind="danger" onClick=${() => post(url`/runs/${run.run_id}/cancel`)}>Stop<//>`}
    <//>
    <${Facts} of=${facts} />`;
}

function Overview({ run, graph, spans, checkpoints }) {
  const { output } = run;
  return html`${graph && html`<${GraphView} outline=${graph} name=${run.agent} checkpoints=${checkpoints} />`}
    <${Section} title="Timeline">
      <${ExternalAgentsNotice} run=${run} spans=${spans} /><${Timeline} run=${run} spans=${spans} checkpoints=${checkpoints} />
    <//>
    <div class="pair">
      <${Labelled} label="Input"><${Code} value=${checkpoints[0].input} /><//>
      ${output !== null &&
      html`<${Labelled} label="Output">
        ${typeof output === "string" ? html`<div class="card"><${Markdown} text=${output} /></div>` : html`<${Code} value=${output} />`}
      <//>`}
    </div>`;
}
