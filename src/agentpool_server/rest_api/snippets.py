"""What to paste into each kind of client to reach an agent."""

from __future__ import annotations

import json
import shlex
from dataclasses import dataclass

from agentpool.store import Page
from agentpool_server.rest_api.operations import PREFIX, RestCall
from agentpool_server.web import is_served, public_url


@dataclass(frozen=True, slots=True)
class Snippet:
    """`text` is a shell command or a client's settings. It holds no credential, and names AGENTPOOL_KEY for one."""

    protocol: str
    client: str
    text: str


async def list_snippets(call: RestCall, name: str) -> Page[Snippet]:
    """List what to paste into a client to reach an agent, for each protocol that is served."""
    url, keyed = public_url(call.pool, call.request), call.pool.manifest.server.auth is not None
    snippets = _snippets(url, call.nodes[name].name, keyed=keyed)
    return Page([found for at, found in snippets.items() if is_served(call.request, at)], None)


def _snippets(url: str, name: str, *, keyed: bool) -> dict[str, Snippet]:
    """Each under the path at which its protocol is served."""

    def curl(path: str, body: object, *headers: str) -> str:
        options = [f"-H '{header}'" for header in ("Content-Type: application/json", *headers)]
        options += ['-H "Authorization: Bearer $AGENTPOOL_KEY"'] * keyed
        return " \\\n  ".join([f"curl {shlex.quote(url + path)}", *options, f"-d {shlex.quote(json.dumps(body))}"])

    hello = {"role": "user", "content": "Hello"}
    thread = {"threadId": "t1", "runId": "r1", "messages": [{"id": "m1", **hello}]}
    message = {"message": {"messageId": "m1", "role": "ROLE_USER", "parts": [{"text": "Hello"}]}}
    mcp = {"type": "http", "url": f"{url}/mcp"}
    mcp |= {"headers": {"Authorization": "Bearer AGENTPOOL_KEY"}} if keyed else {}
    editor = {"type": "custom", "command": "agentpool", "args": ["attach", url, *["--key", "AGENTPOOL_KEY"] * keyed]}
    opencode = shlex.join(["opencode", "run", "--attach", f"{url}/opencode", "--agent", name, "Hello"])
    return {
        PREFIX: Snippet("rest", "REST", curl(f"{PREFIX}/agents/{name}/invoke", {"input": "Hello"})),
        "/v1/": Snippet("openai", "OpenAI", curl("/v1/chat/completions", {"model": name, "messages": [hello]})),
        "/agui": Snippet("agui", "AG-UI", curl(f"/agui/{name}", thread)),
        "/a2a": Snippet("a2a", "A2A", curl(f"/a2a/{name}/rest/message:send", message, "A2A-Version: 1.0")),
        "/mcp": Snippet("mcp", "MCP", json.dumps({"mcpServers": {"agentpool": mcp}}, indent=2)),
        "/acp": Snippet("acp", "Editors", json.dumps({"agent_servers": {"agentpool": editor}}, indent=2)),
        "/opencode": Snippet("opencode", "OpenCode", 'OPENCODE_SERVER_PASSWORD="$AGENTPOOL_KEY" ' * keyed + opencode),
    }
