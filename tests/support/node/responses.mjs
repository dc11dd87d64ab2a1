// Usage: node responses.mjs BASE_URL < prompts.json. Prints what the npm SDK made of each exchange.
import { json } from "node:stream/consumers";
import OpenAI from "openai";

const client = new OpenAI({ baseURL: process.argv[2], apiKey: "unused" });
const prompts = await json(process.stdin);
const tools = [{ type: "function", name: "weather", parameters: { type: "object" } }];

const textOf = (response) =>
  response.output.flatMap((item) => (item.type === "message" ? item.content.map((part) => part.text) : [])).join("");

async function converse(create) {
  const send = (input, options) => create({ model: "desk", input, ...options });
  const gated = await send(prompts.gated);
  const approval = { type: "mcp_approval_response", approval_request_id: gated.output.at(-1).id, approve: true };
  const asked = await send(prompts.weather, { tools });
  const call = asked.output.at(-1);
  const output = { type: "function_call_output", call_id: call.call_id, output: `rain in ${JSON.parse(call.arguments).city}` };
  return {
    own: textOf(await send(prompts.own)),
    approved: textOf(await send([approval], { previous_response_id: gated.id })),
    weather: textOf(await send([output], { tools, previous_response_id: asked.id })),
    long: (await send(prompts.long)).status,
    cut: await send(prompts.cut).catch((error) => error.code),
  };
}

async function resume() {
  const { id: conversation } = await client.conversations.create();
  const { id } = await client.responses.create({ model: "desk", input: prompts.own, conversation, background: true });
  const numbers = [];
  const stream = client.responses.stream({ response_id: id, starting_after: 3 });
  stream.on("event", (event) => numbers.push(event.sequence_number));
  const text = textOf(await stream.finalResponse());
  const items = await client.conversations.items.list(conversation);
  return { first: numbers[0], text, items: items.data.map((item) => item.type) };
}

console.log(
  JSON.stringify({
    whole: await converse((request) => client.responses.create(request)),
    streamed: await converse((request) => client.responses.stream(request).finalResponse()),
    resumed: await resume(),
  }),
);
