// An editor on the npm SDK: node acp.mjs AGENTPOOL CONFIG CWD MCP_SERVERS_JSON PROMPT
// With the ws:// or http:// address of /acp as CONFIG, it starts no process.
// It prompts, allows what is asked, loads the session again, and prints all that passed as JSON.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { Readable, Writable } from "node:stream";
import * as acp from "@agentclientprotocol/sdk";
import { createHttpStream } from "@agentclientprotocol/sdk/experimental/http-client";
import { createWebSocketStream } from "@agentclientprotocol/sdk/experimental/ws-client";

const [command, config, cwd, servers, text] = process.argv.slice(2);
const connect = { ws: createWebSocketStream, http: createHttpStream }[config.split("://")[0]];
const child = !connect && spawn(command, ["serve", config, "--protocol", "acp"], { stdio: ["pipe", "pipe", "inherit"] });
const exited = child ? once(child, "exit") : [0];
const wire = child ? acp.ndJsonStream(Writable.toWeb(child.stdin), Readable.toWeb(child.stdout)) : connect(config);

const sent = [];
const received = [];
const tap = (record) =>
  new TransformStream({
    transform(message, controller) {
      record.push(message);
      controller.enqueue(message);
    },
  });
const outgoing = tap(sent);
outgoing.readable.pipeTo(wire.writable).catch(() => {});

let said = "";
const result = await acp
  .client({ name: "test-editor" })
  .onNotification("session/update", ({ params: { update } }) => {
    if (update.sessionUpdate === "agent_message_chunk") said += update.content.text;
  })
  .onRequest("session/request_permission", ({ params: { options } }) => ({
    outcome: { outcome: "selected", optionId: options.find((option) => option.kind === "allow_once").optionId },
  }))
  .connectWith({ writable: outgoing.writable, readable: wire.readable.pipeThrough(tap(received)) }, async (agent) => {
    const where = { cwd, mcpServers: JSON.parse(servers) };
    await agent.request("initialize", { protocolVersion: acp.PROTOCOL_VERSION, clientCapabilities: {} });
    const { sessionId } = await agent.request("session/new", where);
    const { stopReason } = await agent.request("session/prompt", { sessionId, prompt: [{ type: "text", text }] });
    const reply = said;
    said = "";
    await agent.request("session/load", { sessionId, ...where });
    return { stopReason, reply, replayed: said };
  });

child.stdin?.end();
const [status] = await exited;
process.stdout.write(JSON.stringify({ ...result, status, sent, received }), () => process.exit());
