import { changeQuery } from "../lib/address.js";
import { get, url } from "../lib/api.js";
import { useData, usePages } from "../lib/data.js";
import { count, NONE, number } from "../lib/format.js";
import { Input, Submit } from "../lib/forms.js";
import { Meter } from "../lib/meter.js";
import { html, useEffect, useState } from "../lib/preact.js";
import { Empty, Loaded, Notice, Problem } from "../lib/states.js";
import { Badge, Facts, Heading, PagedTable, Section, Table } from "../lib/widgets.js";

const MAX_FAILURES = 100;

const BASE_COLUMNS = {
  Name: ({ name, description }) =>
    html`<a class="strong" href=${url`#/knowledge/${name}`}>${name}</a><div class="hint clipped">${description}</div>`,
  Status: (base) => html`<${BaseBadge} base=${base} />`,
  Files: ({ files, files_done }) => (files_done < files ? `${number(files_done)} of ${number(files)}` : number(files)),
  Unreadable: ({ failures }) => (failures.length ? html`<${Badge} status="failed" label=${number(failures.length)} />` : NONE),
  Passages: ({ chunks }) => number(chunks),
};
const FILE_COLUMNS = {
  File: ({ source, reason, warning }) => html`<div class="path">${source}</div><div class="hint">${reason ?? warning}</div>`,
  Status: ({ status }) => html`<${Badge} status=${status} />`,
  Passages: ({ chunks }) => (chunks ? number(chunks) : NONE),
};

const BaseBadge = ({ base: { status, error } }) => html`<${Badge} status=${error ? "stalled" : status} />`;

export function KnowledgePage() {
  const empty = html`<${Empty} title="There are no knowledge bases"
    about="A base is a folder of documents that agents search. The manifest lists them under “knowledge”." />`;
  return html`<${Heading} title="Knowledge" about="The documents that your agents search." />
    <${PagedTable} pages=${usePages("/knowledge", {}, { poll: true })} columns=${BASE_COLUMNS} id="name" empty=${empty} />`;
}

export function KnowledgeBasePage({ id: name, query }) {
  const show = (base) =>
    html`<${Heading} title=${html`${name}<${BaseBadge} base=${base} />`} about=${base.description} />
      <div class="stack loose">
        <${Progress} base=${base} />
        <${Section} title="Try a search" hint="It searches as an agent does. The best passage comes first.">
          <${Search} name=${name} question=${query.q} />
        <//>
        ${base.failures.length > 0 && html`<${Failures} files=${base.failures} />`}
        <${Section} title="Files"><${Files} base=${base} /><//>
      </div>`;
  return html`<${Loaded} from=${useData(() => get(url`/knowledge/${name}`), [name], { poll: true })}>${show}<//>`;
}

function Progress({ base: { files, files_done, chunks, embedder, embedded_chunks, failures, error } }) {
  const facts = { Files: number(files), Unreadable: number(failures.length), Passages: number(chunks), Embedder: embedder ?? "None" };
  const stage = (verb, done, total, noun) =>
    done < total && html`<div><span class="label">${verb} ${number(done)} of ${count(total, noun)}</span><${Meter} share=${done / total} tone="busy" /></div>`;
  return html`<div class="stack">
    ${error && html`<${Problem} message="Indexing has stalled, and is tried again. ${error}" />`}
    <${Facts} of=${facts} />
    ${stage("Read", files_done, files, "file")}${embedder && stage("Embedded", embedded_chunks, chunks, "passage")}
  </div>`;
}

/** It waits for Enter, since embedding a question may cost money. */
function Search({ name, question = "" }) {
  const [text, setText] = useState(question);
  useEffect(() => setText(question), [question]);
  const found = useData(async () => (question ? get(url`/knowledge/${name}/search`, { q: question }) : null), [name, question]);
  const search = (event) => (event.preventDefault(), text.trim() === question ? found.reload() : changeQuery({ q: text.trim() }));
  const show = ({ items, caveats }) =>
    html`${caveats.map((caveat) => html`<${Notice}>${caveat}<//>`)}
      <p class="hint" role="status">${items.length ? count(items.length, "passage") : "No passage matches."}</p>
      ${items.map((passage) => html`<${Passage} ...${passage} />`)}`;
  return html`<form class="bar" role="search" onSubmit=${search}>
      <${Input} type="search" aria-label="Question" placeholder="A question or keywords" value=${text} onChange=${setText} />
      <${Submit}>Search<//>
    </form>
    ${question && html`<${Loaded} from=${found}>${show}<//>`}`;
}

const Passage = ({ text, source, page, section, score }) =>
  html`<article class="card stack">
    <div class="meta">
      <h3 class="path">${source}</h3>
      ${[page && `Page ${page}`, section, `Score ${number(score)}`].filter(Boolean).map((fact) => html`<span>${fact}</span>`)}
    </div>
    <p class="plain" dir="auto">${text}</p>
  </article>`;

const Failures = ({ files }) =>
  html`<${Section} title="Could not be read" hint=${files.length > MAX_FAILURES && `The first ${MAX_FAILURES}. The rest are marked below.`}>
    <${Table} columns=${{ File: FILE_COLUMNS.File }} rows=${files.slice(0, MAX_FAILURES)} id="source" />
  <//>`;

function Files({ base }) {
  const files = usePages(url`/knowledge/${base.name}/files`, {}, { poll: true });
  const empty = html`<p class="muted">${base.status === "ready" ? "Its paths hold no documents." : "Looking for documents…"}</p>`;
  return html`<${PagedTable} pages=${files} columns=${FILE_COLUMNS} id="source" empty=${empty} />`;
}
