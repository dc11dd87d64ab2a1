import { signIn } from "../lib/api.js";
import { Form, Submit, TextField } from "../lib/forms.js";
import { html, useEffect, useRef, useState } from "../lib/preact.js";

export function SignInPage() {
  const [credential, setCredential] = useState("");
  const input = useRef(null);
  useEffect(() => {
    document.title = "Sign in · Studio";
    input.current.focus();
  }, []);

  async function submit() {
    await signIn(credential.trim());
    location.reload();
  }

  return html`<main class="sign-in">
    <${Form} class="card stack" onSubmit=${submit} actions=${html`<${Submit}>Sign in<//>`}>
      <img src="assets/icon.svg" alt="" />
      <h1>Sign in to Studio</h1>
      <${TextField} label="API key or token" hint="The same one that you would give to any other client." required
        type="password" autocomplete="current-password" ref=${input} value=${credential} onChange=${setCredential} />
    <//>
  </main>`;
}
