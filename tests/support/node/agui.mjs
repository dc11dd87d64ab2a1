// Keeps real HttpAgents for tests/protocols/agui/client.py. Commands and replies are lines of JSON.
import { AsyncLocalStorage } from "node:async_hooks";
import { HttpAgent } from "@ag-ui/client";

const agents = new Map();
const warnings = new AsyncLocalStorage();
const stray = [];
console.warn = (...words) => (warnings.getStore() ?? stray).push(words.join(" "));
console.error = () => {}; // it only repeats what runAgent rejects with

async function run({ key, url, threadId, messages, add, state, frames, parameters }) {
  if (!agents.has(key)) agents.set(key, new HttpAgent({ url, threadId }));
  const agent = agents.get(key);
  agent.url = url;
  if (frames) agent.fetch = async () => new Response(frames, { headers: { "content-type": "text/event-stream" } });
  if (messages) agent.setMessages(messages);
  if (state) agent.setState(state);
  agent.addMessages(add);
  const events = [];
  let error = null;
  try {
    await agent.runAgent(parameters, { onEvent: ({ event }) => void events.push(event) });
  } catch (thrown) {
    error = thrown.message;
  }
  return { events, error, messages: agent.messages, state: agent.state, interrupts: agent.pendingInterrupts };
}

async function obey({ id, abort, ...command }) {
  const warned = [];
  const reply = abort ? agents.get(abort).abortRun() : await warnings.run(warned, run, command);
  process.stdout.write(JSON.stringify({ id, warnings: [...warned, ...stray.splice(0)], ...reply }) + "\n");
}

let rest = "";
for await (const chunk of process.stdin.setEncoding("utf8")) {
  const lines = (rest + chunk).split("\n");
  rest = lines.pop();
  lines.forEach((line) => obey(JSON.parse(line)));
}
process.exit(0);
