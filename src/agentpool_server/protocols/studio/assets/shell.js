// The frame around every page: navigation, the inbox's count, and the banner for an unreachable daemon.

import { OpenInterrupts } from "./interrupts/open.js";
import { useAddress } from "./lib/address.js";
import { isSignedIn, signOut } from "./lib/api.js";
import { discardAllDrafts } from "./lib/drafts.js";
import { Icon } from "./lib/icons.js";
import { AppContext, html, useAbortable, useErrorBoundary, useLayoutEffect } from "./lib/preact.js";
import { useMemo, useRef, useUpdates } from "./lib/preact.js";
import { Problem } from "./lib/states.js";
import { Button, IconButton } from "./lib/widgets.js";
import { routeOf } from "./router.js";
import { sectionNamed, useSections } from "./sections.js";
import { switchTheme } from "./theme.js";

export function Shell({ me }) {
  const app = useMemo(() => ({ me, interrupts: new OpenInterrupts() }), [me]);
  const { items, hasMore, isConnected } = useUpdates(app.interrupts);
  useAbortable((signal) => app.interrupts.connect(signal), [app]);
  const { path, query } = useAddress();
  const { section, title, Page, isFull, props } = routeOf(path, me);
  const sections = useSections(me);
  const pageKey = isFull ? title : `${title} ${props.id}`;
  const waiting = items?.length ? `${items.length}${hasMore ? "+" : ""}` : "";
  const main = useRef(null);

  useLayoutEffect(() => {
    document.title = `${waiting && `(${waiting}) `}${title} · Studio`;
  }, [waiting, title]);
  useLayoutEffect(() => {
    main.current.scrollTop = 0;
    main.current.focus({ preventScroll: true });
  }, [pageKey]);

  const link = ({ name, label, isMain }) =>
    html`<a href="#/${name}" class=${isMain ? null : "minor"} aria-current=${name === section ? "page" : null}>
      <${Icon} name=${name} /><span>${label}</span>${name === "inbox" && html`<span class="counter">${waiting}</span>`}
    </a>`;
  return html`<div class="shell">
    <${Button} kind="skip" onClick=${() => main.current.focus()}>Skip to the page<//>
    <header class="brand">
      <img src="assets/icon.svg" alt="" /><strong>${me.pool ?? "agentpool"}</strong><span>Studio</span>
    </header>
    <nav class="places" aria-label="Pages">
      ${sections.map(link)}
      <a href="#/more" class="more" aria-current=${section && !sectionNamed(section)?.isMain ? "true" : null}>
        <${Icon} name="more" /><span>More</span>
      </a>
    </nav>
    <div class="account">
      <span title="Workspace ${me.workspace}">${me.user}</span>
      <${IconButton} icon="theme" label="Switch theme" onClick=${switchTheme} />
      ${isSignedIn() && html`<${IconButton} icon="out" label="Sign out" onClick=${leave} />`}
    </div>
    <div class="stage">
      ${!isConnected && html`<div class="offline" role="alert">The daemon cannot be reached. Reconnecting…</div>`}
      <main ref=${main} tabindex="-1">
        <${AppContext.Provider} value=${app}>
          <${PageFrame} key=${pageKey} isFull=${isFull}><${Page} ...${props} query=${query} /><//>
        <//>
      </main>
    </div>
  </div>`;
}

/** A fault in one page leaves the navigation working. */
function PageFrame({ isFull, children }) {
  const [error] = useErrorBoundary((error) => console.error(error));
  if (error) return html`<div class="page"><${Problem} message="This page could not be shown. ${error.message}" /></div>`;
  return html`<div class=${isFull ? "page full" : "page stack"}>${children}</div>`;
}

/** The next user starts at the first page, since they may not see this one. */
async function leave() {
  await Promise.allSettled([discardAllDrafts(), signOut()]);
  history.replaceState(null, "", "#/");
  location.reload();
}
