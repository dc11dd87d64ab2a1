import { get, isSignedIn, signIn } from "./lib/api.js";
import { useData } from "./lib/data.js";
import { html, render, useAbortable, useState } from "./lib/preact.js";
import { Loaded } from "./lib/states.js";
import { SignInPage } from "./pages/sign-in.js";
import { Shell } from "./shell.js";
import { applyTheme } from "./theme.js";

const signInMode = document.documentElement.dataset.signIn;

/** The caller, or null if they must sign in. */
async function identify() {
  // The link that `agentpool serve` prints on a terminal.
  const key = signInMode === "never" && location.hash.match(/^#key=([\w-]+)$/)?.[1];
  if (key) {
    history.replaceState(null, "", "#/");
    await signIn(key);
  }
  if (signInMode === "always" && !isSignedIn()) return null;
  try {
    const me = await get("/me");
    return { ...me, isAdmin: me.roles.includes("admin") };
  } catch (error) {
    if (error.status === 401) return null;
    throw error;
  }
}

function App() {
  const [isSignedOut, setSignedOut] = useState(false);
  useAbortable((signal) => addEventListener("signed-out", () => setSignedOut(true), { signal }), []);
  const show = (me) => (me && !isSignedOut ? html`<${Shell} me=${me} />` : html`<${SignInPage} />`);
  return html`<${Loaded} from=${useData(identify, [])}>${show}<//>`;
}

applyTheme();
render(html`<${App} />`, document.getElementById("app"));
