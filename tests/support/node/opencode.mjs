// Drives a server with both generations of OpenCode's SDK, and prints what they saw.
// Usage: opencode.mjs BASE_URL DIRECTORY PROMPT, where the prompt leads to a permission request.
import { createOpencodeClient } from "@opencode-ai/sdk";
import { createOpencodeClient as createV2 } from "@opencode-ai/sdk/v2";

const [baseUrl, directory, text] = process.argv.slice(2);
const options = { baseUrl, directory, throwOnError: true };
const classic = createOpencodeClient(options);
const v2 = createV2(options);
const textOf = (message) => message.parts.map((part) => part.text ?? "").join("");

const { data: session } = await classic.session.create();
const sessionID = session.id;
const path = { id: sessionID };
const { data: answer } = await classic.session.prompt({ path, body: { parts: [{ type: "text", text: "hi" }] } });

let streamed = "";
const { stream } = await v2.event.subscribe();
for await (const { type, properties } of stream) {
  if (type === "server.connected") await v2.session.promptAsync({ sessionID, parts: [{ type: "text", text }] });
  if (properties.sessionID !== sessionID) continue;
  if (type === "permission.asked") await v2.permission.reply({ requestID: properties.id, reply: "once" });
  if (type === "message.part.delta") streamed += properties.delta;
  if (type === "session.idle") break;
}

const { data: messages } = await classic.session.messages({ path });
const { error } = await classic.session.get({ path: { id: "ses_missing" }, throwOnError: false });
const seen = { directory: session.directory, answer: textOf(answer), streamed, history: messages.map(textOf), error: error.name };
process.stdout.write(JSON.stringify(seen), () => process.exit());
