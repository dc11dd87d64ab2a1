// Keeps real HttpAgents for tests/protocols/agui/client.py.
import { HttpAgent } from "@ag-ui/client";
import { serve } from "./commands.mjs";

const agents = new Map();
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

await serve(({ abort, ...command }) => (abort ? agents.get(abort).abortRun() : run(command)));
