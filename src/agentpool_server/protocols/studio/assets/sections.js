// The sections of the navigation, and who sees each. A section's name is also its path and its icon.

import { get } from "./lib/api.js";
import { useData } from "./lib/data.js";

/** A phone's bar has room only for those that are `isMain`, and lists the rest under More. */
const SECTIONS = [
  { name: "agents", label: "Agents", isMain: true },
  { name: "chat", label: "Chat", isMain: true },
  { name: "inbox", label: "Inbox", isMain: true },
  { name: "runs", label: "Runs", isMain: true },
  { name: "usage", label: "Usage", about: "Spend, tokens and budgets" },
  { name: "knowledge", label: "Knowledge", about: "The documents that agents search" },
  { name: "account", label: "Your data", about: "Memories and connected accounts" },
  { name: "keys", label: "Keys", about: "Make and revoke API keys", isForAdmins: true },
  { name: "users", label: "Users", about: "Export or erase a user's data", isForAdmins: true },
  { name: "audit", label: "Audit log", about: "Who did what, and when", isForAdmins: true },
];

export const sectionNamed = (name) => SECTIONS.find((section) => section.name === name);

/** The sections that `me` can use. */
export function useSections({ isAdmin }) {
  const hasKnowledge = useData(async () => isAdmin || (await get("/knowledge", { limit: 1 })).items.length > 0, []).data;
  return SECTIONS.filter(({ name, isForAdmins }) => isAdmin || (name === "knowledge" ? hasKnowledge : !isForAdmins));
}
