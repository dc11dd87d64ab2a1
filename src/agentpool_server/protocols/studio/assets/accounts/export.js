import { url } from "../lib/api.js";
import { download } from "../lib/download.js";

/** Download all that the daemon has stored of a user. */
export const exportUser = (user) => download(`${user}.json`, url`/users/${user}/export`);
