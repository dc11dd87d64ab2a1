// The light or dark theme. It follows the system until the user switches it.

const KEY = "agentpool.theme";

export function applyTheme() {
  document.documentElement.style.colorScheme = localStorage.getItem(KEY) ?? "";
}

export function switchTheme() {
  const other = matchMedia("(prefers-color-scheme: dark)").matches ? "light" : "dark";
  if (localStorage.getItem(KEY) === other) localStorage.removeItem(KEY);
  else localStorage.setItem(KEY, other);
  applyTheme();
}
