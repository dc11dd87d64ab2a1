import { get, isSignedIn, signIn } from "./lib/api.js";
import { fill } from "./lib/dom.js";
import { asyncView } from "./lib/states.js";
import { signInPage } from "./pages/sign-in.js";
import { shell } from "./shell.js";
import { applyTheme } from "./theme.js";

const app = document.getElementById("app");
const signInMode = document.documentElement.dataset.signIn;

async function start() {
  // The link that `agentpool serve` prints on a terminal.
  const key = signInMode === "never" && location.hash.match(/^#key=([\w-]+)$/)?.[1];
  if (key) {
    history.replaceState(null, "", "#/");
    await signIn(key);
  }
  if (signInMode === "always" && !isSignedIn()) return signInPage();
  try {
    const me = await get("/me");
    const signedIn = new AbortController();
    addEventListener("signed-out", () => (signedIn.abort(), fill(app, signInPage())), { once: true });
    return shell({ ...me, isAdmin: me.roles.includes("admin") }, signedIn.signal);
  } catch (error) {
    if (error.status === 401) return signInPage();
    throw error;
  }
}

applyTheme();
asyncView(start, app);
