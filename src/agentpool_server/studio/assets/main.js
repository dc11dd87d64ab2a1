import { get, isSignedIn } from "./lib/api.js";
import { fill } from "./lib/dom.js";
import { loaded } from "./lib/states.js";
import { signInPage } from "./pages/sign-in.js";
import { shell } from "./shell.js";
import { applyTheme } from "./theme.js";

const app = document.getElementById("app");
const needed = document.documentElement.dataset.signIn;

async function start() {
  if (needed === "always" && !isSignedIn()) return signInPage();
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
loaded(start, app);
