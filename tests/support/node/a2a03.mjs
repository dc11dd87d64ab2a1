// What a2a.mjs does, on the npm SDK for A2A 0.3: node a2a03.mjs URL BINDING PROMPT WEBHOOK
import { randomUUID } from "node:crypto";
import { ClientFactory, ClientFactoryOptions } from "a2a03/client";

const [url, binding, prompt, webhook] = process.argv.slice(2);
const options = ClientFactoryOptions.createFrom(ClientFactoryOptions.default, { preferredTransports: [binding] });
const client = await new ClientFactory(options).createFromUrl(url);

const say = (kind, value, ids) => ({
  message: { kind: "message", messageId: randomUUID(), role: "user", parts: [{ kind, [kind]: value }], ...ids },
});
const textOf = (artifact) => artifact.parts.map((part) => part.text).join("");

const asking = await Array.fromAsync(client.sendMessageStream(say("text", prompt)));
const { id, contextId } = asking[0];
const [approval] = asking.at(-1).status.message.parts[1].data.interrupts;
const [snapshot] = await Array.fromAsync(client.resubscribeTask({ id }));
await client.setTaskPushNotificationConfig({ taskId: id, pushNotificationConfig: { id: "hook", url: webhook } });
const answered = await Array.fromAsync(client.sendMessageStream(say("data", { approved: true }, { taskId: id })));
const chunks = answered.filter(({ kind }) => kind === "artifact-update");

console.log(
  JSON.stringify({
    asked: approval.arguments,
    snapshot: snapshot.kind,
    streamed: chunks.map(({ artifact }) => textOf(artifact)).join(""),
    stored: textOf((await client.getTask({ id })).artifacts[0]),
    next: textOf((await client.sendMessage(say("text", "thanks", { contextId }))).artifacts[0]),
  }),
);
