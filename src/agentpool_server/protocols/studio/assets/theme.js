// Light or dark: as the system says, until the user chooses the other.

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
