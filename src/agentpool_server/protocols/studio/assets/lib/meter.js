import { html } from "./preact.js";

/** A bar that is filled to `share`, from 0 to 1. It repeats figures that stand beside it, so screen readers skip it. */
export const Meter = ({ share, tone }) =>
  html`<span class="meter" data-tone=${tone} aria-hidden="true"><i style="width: ${Math.min(share, 1) * 100}%" /></span>`;
