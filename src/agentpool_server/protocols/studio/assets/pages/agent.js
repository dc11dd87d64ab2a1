import { ConfigTab } from "../agents/config.js";
import { ConnectTab } from "../agents/connect.js";
import { DebugTab } from "../agents/debug.js";
import { OverviewTab } from "../agents/overview.js";
import { PromptsTab } from "../agents/prompts.js";
import { get, url } from "../lib/api.js";
import { useData } from "../lib/data.js";
import { humanize, kindName } from "../lib/format.js";
import { html } from "../lib/preact.js";
import { Loaded } from "../lib/states.js";
import { Heading, HealthBadge, Tabs, Tag } from "../lib/widgets.js";

const TABS = { overview: OverviewTab, prompts: PromptsTab, debug: DebugTab, connect: ConnectTab, config: ConfigTab };

export function AgentPage({ id: name, tab }) {
  const loaded = useData(() => Promise.all([get(url`/agents/${name}`), get(url`/agents/${name}/health`)]), [name]);
  const current = Object.hasOwn(TABS, tab) ? tab : "overview";
  const links = Object.fromEntries(Object.keys(TABS).map((key) => [humanize(key), url`#/agents/${name}/${key}`]));

  function show([agent, health]) {
    const title = html`${agent.display_name}<${Tag}>${kindName(agent.kind)}<//><${HealthBadge} health=${health} />`;
    return html`<${Heading} title=${title} about=${agent.description}>
        ${agent.editable && html`<a class="button" href=${url`#/agents/${name}/edit`}>Edit</a>`}
        <a class="button primary" href=${url`#/chat?agent=${name}`}>Chat</a>
      <//>
      <${Tabs} links=${links} current=${humanize(current)} />
      <div class="stack loose"><${TABS[current]} agent=${agent} health=${health} onChange=${loaded.reload} /></div>`;
  }

  return html`<${Loaded} from=${loaded}>${show}<//>`;
}
