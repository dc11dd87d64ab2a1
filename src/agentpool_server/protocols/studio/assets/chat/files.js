// A file in a message: one that a user attached, which holds its data, or one that an agent made, which has an id.

import { request, url } from "../lib/api.js";
import { useData } from "../lib/data.js";
import { saveFile } from "../lib/download.js";
import { Link } from "../lib/markdown.js";
import { html } from "../lib/preact.js";
import { Button } from "../lib/widgets.js";

const IMAGE_TYPES = ["image/png", "image/jpeg", "image/gif", "image/webp"];

export function Attachment({ file }) {
  const { media_type: type, data, name } = file;
  const label = name ?? type;
  if (file.id) return html`<${StoredFile} file=${file} />`;
  if (!data) return html`<div class="chip"><${Link} href=${file.url ?? ""}>${label}<//></div>`;
  if (IMAGE_TYPES.includes(type)) return html`<img class="picture" src="data:${type};base64,${data}" alt=${label} />`;
  return html`<a class="chip" href="data:application/octet-stream;base64,${data}" download=${name ?? "file"}>${label}</a>`;
}

/** An address alone would not carry the sign-in, so the page fetches the file. */
function StoredFile({ file: { id, name, media_type: type, size } }) {
  const read = async () => (await request("GET", url`/../../files/${id}`)).blob();
  const picture = useData(async () => IMAGE_TYPES.includes(type) && base64Of(await read()), [id]).data;
  // Without its own type, a page that an agent wrote can never open under Studio's origin.
  const download = async () => saveFile(name, new Blob([await read()], { type: "application/octet-stream" }));
  return html`<div class="file">
    ${picture && html`<img class="picture" src="data:${type};base64,${picture}" alt=${name} />`}
    <${Button} kind="small" title="Download" onClick=${download}>
      <span class="clipped">${name}</span><span class="muted">${fileSize(size)}</span>
    <//>
  </div>`;
}

export function base64Of(blob) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onerror: reject });
    reader.onload = () => resolve(reader.result.split(",")[1] ?? "");
    reader.readAsDataURL(blob);
  });
}

const fileSize = (bytes) =>
  bytes < 1000 ? `${bytes} B` : bytes < 999_500 ? `${Math.round(bytes / 1000)} kB` : `${(bytes / 1e6).toFixed(1)} MB`;
