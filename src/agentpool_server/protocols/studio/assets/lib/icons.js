import { html } from "./preact.js";

const PATHS = {
  agents: "M4 4h6v6H4zM14 4h6v6h-6zM4 14h6v6H4zM14 14h6v6h-6z",
  chat: "M4 5h16v11H10l-4 4v-4H4z",
  inbox: "M4 13l3-8h10l3 8v6H4zM4 13h5l1 2.500h4l1-2.500h5",
  runs: "M4 6h8M8 12h9M13 18h7",
  usage: "M5 20v-7M10 20V5M15 20v-10M20 20v-4",
  knowledge: "M12 7c-2-2-5-2-8-2v13c3 0 6 0 8 2 2-2 5-2 8-2V5c-3 0-6 0-8 2zM12 7v13",
  account: "M12 4a4 4 0 1 0 0 8 4 4 0 0 0 0-8zM5 20c0-3 3-5 7-5s7 2 7 5",
  keys: "M8 12a4 4 0 1 0 0 8 4 4 0 0 0 0-8zM11 13l9-9M17 7l3 3M14 10l2 2",
  users: "M9 5a3.500 3.500 0 1 0 0 7 3.500 3.500 0 0 0 0-7zM3 19c0-2 2-4 6-4s6 2 6 4M16 5a3.500 3.500 0 0 1 0 7M18 15c2 1 3 2 3 4",
  audit: "M6 4h12v16H6zM9 9h6M9 12h6M9 15h4",
  more: "M5 11v2M12 11v2M19 11v2",
  minus: "M5 12h14",
  fit: "M4 9V4h5M15 4h5v5M20 15v5h-5M9 20H4v-5",
  plus: "M12 5v14M5 12h14",
  send: "M12 19V5M6 11l6-6 6 6",
  stop: "M7 7h10v10H7z",
  attach: "M8 9v7a4 4 0 0 0 8 0V6.500a2.500 2.500 0 0 0-5 0V15",
  theme: "M12 4a8 8 0 1 0 0 16 8 8 0 0 0 0-16zM12 4v16M12 9h7M12 15h7",
  out: "M10 5H5v14h5M10 12h10M16 8l4 4-4 4",
  good: "M4 11h4v8H4zM8 11l4-7c2 0 2 2 1.500 6H20l-2 9H8",
  bad: "M4 13h4V5H4zM8 13l4 7c2 0 2-2 1.500-6H20l-2-9H8",
  edit: "M5 19l1-4L16 5l3 3L9 18z",
  copy: "M9 9h11v11H9zM15 5V4H4v11h1",
  again: "M19 12a7 7 0 1 1-2.200-5.100L19 9M19 4v5h-5",
  fork: "M12 20v-7L6 7M12 13l6-6M5 11V6h5M19 11V6h-5",
  close: "M6 6l12 12M18 6L6 18",
  list: "M4 7h16M4 12h16M4 17h10",
  play: "M8 5l11 7-11 7z",
  trash: "M5 7h14M10 7V4h4v3M7 7l1 13h8l1-13",
};

export const Icon = ({ name }) =>
  html`<svg class="icon" viewBox="0 0 24 24" aria-hidden="true"><path d=${PATHS[name]} /></svg>`;
