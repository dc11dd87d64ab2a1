// Usage: node client.mjs BASE_URL < prompts.json. Prints what the npm SDK made of each reply.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";

const { OpenAI } = createRequire(new URL("../../../support/node/", import.meta.url))("openai");
const client = new OpenAI({ baseURL: process.argv[2], apiKey: "unused" });
const prompts = JSON.parse(readFileSync(0, "utf8"));

const user = (content) => ({ role: "user", content });
const request = (...messages) => ({ model: "desk", messages });
const whole = (body) => client.chat.completions.create(body);
const streamed = (body) =>
  client.chat.completions.stream({ ...body, stream_options: { include_usage: true } }).finalChatCompletion();
const weather = {
  type: "function",
  function: { name: "weather", parameters: { type: "object" }, parse: JSON.parse, function: ({ city }) => `rain in ${city}` },
};

const results = { models: (await client.models.list()).data.map((model) => model.id) };
for (const [name, ask] of Object.entries({ whole, streamed })) {
  const own = await ask(request(user(prompts.own)));
  const question = (await ask(request(user(prompts.gated)))).choices[0].message;
  const answered = await ask(request(user(prompts.gated), question, user("approve")));
  const tools = { ...request(user(prompts.weather)), tools: [weather], stream: ask === streamed };
  results[name] = {
    own: own.choices[0].message.content,
    tokens: own.usage.total_tokens,
    approved: answered.choices[0].message.content,
    weather: await client.chat.completions.runTools(tools).finalContent(),
    cut: await ask(request(user(prompts.cut))).catch((error) => error.code),
    unknown: await ask({ ...request(user("Hi")), model: "nobody" }).catch((error) => error.code),
  };
}
console.log(JSON.stringify(results));
