// Serves tests/support/node_client.py. Commands and replies are lines of JSON, and commands may overlap.
import { AsyncLocalStorage } from "node:async_hooks";

const warnings = new AsyncLocalStorage();
const stray = [];
console.warn = (...words) => (warnings.getStore() ?? stray).push(words.join(" "));

export async function serve(handle) {
  async function obey({ id, ...command }) {
    const warned = [];
    const reply = await warnings.run(warned, handle, command);
    process.stdout.write(JSON.stringify({ id, warnings: [...warned, ...stray.splice(0)], ...reply }) + "\n");
  }

  let rest = "";
  for await (const chunk of process.stdin.setEncoding("utf8")) {
    const lines = (rest + chunk).split("\n");
    rest = lines.pop();
    lines.forEach((line) => obey(JSON.parse(line)));
  }
  process.exit(0);
}
