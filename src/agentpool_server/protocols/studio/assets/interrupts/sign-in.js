// The controls of a sign-in that a tool needs.

import { request } from "../lib/api.js";
import { Form, Submit, TextField } from "../lib/forms.js";
import { Link } from "../lib/markdown.js";
import { html, useState } from "../lib/preact.js";
import { Button, Disclosure } from "../lib/widgets.js";

export function SignInControls({ interrupt: { id, arguments: { url, server } }, answer }) {
  const [code, setCode] = useState("");

  // Begun with the user's credential, a sign-in needs no code. That takes the link's own origin, for its cookie.
  async function start() {
    const isHere = new URL(url).origin === location.origin;
    const headers = { accept: "application/json" };
    const address = isHere ? (await (await request("GET", `/../../sign-in/${id}`, { headers })).json()).url : url;
    if (!/^https?:\/\//i.test(address)) throw new Error(`${server} gave no address to sign in at.`);
    open(address, "_blank", "noopener,noreferrer");
  }

  function sendCode() {
    if (!code.trim()) throw new Error("Enter the code from the last page of the sign-in.");
    return answer({ value: code.trim() });
  }

  return html`<div class="actions">
      <${Button} kind="primary" onClick=${start}>Sign in to ${server}<//>
      <${Button} onClick=${() => answer({ approved: false })}>Decline<//>
    </div>
    <${Disclosure} class="tool by-code" summary="No tab opened, or it shows a code?">
      <${Form} onSubmit=${sendCode} actions=${html`<${Submit}>Send the code<//>`}>
        <p>Open <${Link} href=${url}>the sign-in page<//>, and enter the code that it ends with.</p>
        <${TextField} label="Code" autocomplete="one-time-code" value=${code} onChange=${setCode} />
      <//>
    <//>`;
}
