import { Code } from "../lib/code.js";
import { html } from "../lib/preact.js";
import { Problem } from "../lib/states.js";
import { Labelled } from "../lib/widgets.js";

/** Why a span or a checkpoint failed. Only an admin is given the `exception`, with its file and line. */
export const Failure = ({ of: { error, exception } }) =>
  html`${error && html`<${Problem} message=${error.message} />`}
    ${exception && html`<${Labelled} label="Exception"><${Code} value=${exception} /><//>`}`;
