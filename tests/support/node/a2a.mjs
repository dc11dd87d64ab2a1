// A caller on the npm SDK for A2A 1.0: node a2a.mjs URL BINDING PROMPT WEBHOOK
// It streams a prompt, approves what is asked, reads the task again, sends one more message, and prints what it saw.
import { randomUUID } from "node:crypto";
import { Role } from "@a2a-js/sdk";
import { ClientFactory, ClientFactoryOptions } from "@a2a-js/sdk/client";

const [url, binding, prompt, webhook] = process.argv.slice(2);
const options = ClientFactoryOptions.createFrom(ClientFactoryOptions.default, { preferredTransports: [binding] });
const client = await new ClientFactory(options).createFromUrl(url);

const say = ($case, value, ids) => ({
  message: { messageId: randomUUID(), role: Role.ROLE_USER, parts: [{ content: { $case, value } }], ...ids },
});
const textOf = (artifact) => artifact.parts.map((part) => part.content.value).join("");
const all = async (stream) => (await Array.fromAsync(stream)).map((event) => event.payload);

const asking = await all(client.sendMessageStream(say("text", prompt)));
const { id, contextId } = asking[0].value;
const [approval] = asking.at(-1).value.status.message.parts[1].content.value.interrupts;
const subscription = client.resubscribeTask({ id });
const snapshot = (await subscription.next()).value.payload;
await client.createTaskPushNotificationConfig({ taskId: id, id: "hook", url: webhook });
const answered = await all(client.sendMessageStream(say("data", { approved: true }, { taskId: id })));
await all(subscription); // it ends with the task
const chunks = answered.filter(({ $case }) => $case === "artifactUpdate");

console.log(
  JSON.stringify({
    asked: approval.arguments,
    snapshot: snapshot.$case,
    streamed: chunks.map(({ value }) => textOf(value.artifact)).join(""),
    stored: textOf((await client.getTask({ id })).artifacts[0]),
    next: textOf((await client.sendMessage(say("text", "thanks", { contextId }))).artifacts[0]),
  }),
);
