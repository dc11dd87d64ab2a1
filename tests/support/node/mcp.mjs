// A host on an npm client: node mcp.mjs sdk|handshake|2026 URL CALLS_JSON
// It makes each call, approves what is asked, and prints what it saw as JSON. Whatever goes wrong reaches stderr.
const [kind, url, calls] = process.argv.slice(2);
const info = { name: "test", version: "1" };
const capabilities = { elicitation: { form: {} } };
const seen = { asked: [], results: [] };

const approve = ({ params }) => {
  seen.asked.push(params.message);
  return { action: "accept", content: { decision: "approve" } };
};
const options = { onprogress: () => {}, resetTimeoutOnProgress: true };

async function firstGeneration() {
  const { Client } = await import("@modelcontextprotocol/sdk/client/index.js");
  const { StreamableHTTPClientTransport } = await import("@modelcontextprotocol/sdk/client/streamableHttp.js");
  const { ElicitRequestSchema } = await import("@modelcontextprotocol/sdk/types.js");
  const client = new Client(info, { capabilities });
  client.setRequestHandler(ElicitRequestSchema, approve);
  return [client, StreamableHTTPClientTransport, (call) => client.callTool(call, undefined, options)];
}

async function secondGeneration() {
  const { Client, StreamableHTTPClientTransport } = await import("@modelcontextprotocol/client");
  const client = new Client(info, { capabilities, ...(kind === "2026" && { versionNegotiation: { mode: "auto" } }) });
  client.setRequestHandler("elicitation/create", approve);
  return [client, StreamableHTTPClientTransport, (call) => client.callTool(call, options)];
}

const [client, Transport, callTool] = await (kind === "sdk" ? firstGeneration() : secondGeneration());
const transport = new Transport(new URL(url));
client.onerror = console.error;
await client.connect(transport);
seen.version = transport.protocolVersion;
seen.tools = (await client.listTools()).tools.map(({ name }) => name);
for (const call of JSON.parse(calls)) seen.results.push(await callTool(call));
client.onerror = undefined; // closing aborts the streams that are still ending
await client.close();
console.log(JSON.stringify(seen));
