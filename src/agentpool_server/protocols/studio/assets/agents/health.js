import { badge } from "../lib/widgets.js";

const LABELS = { ok: "Healthy", failing: "Failing", unknown: "No result yet" };

export const healthBadge = ({ status }) => badge(status, LABELS[status]);
