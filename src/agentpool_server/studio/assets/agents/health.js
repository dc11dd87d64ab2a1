import { badge } from "../lib/widgets.js";

const LABELS = { ok: "Healthy", failing: "Failing", unknown: "Not yet run" };

export const healthBadge = ({ status }) => badge(status, LABELS[status]);
