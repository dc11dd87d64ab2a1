"""An MCP server that is one of the pool's own scripts: what it logs, and what a reload does to it."""

import httpx2

from tests.support.daemon import DEADLINE, wait_until
from tests.support.upstream import Call, Say, script

MANIFEST = """
agents:
  desk:
    model: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}"}
    mcp_servers: [{command: "${PYTHON}", args: [crm.py], env: {CRM_TOKEN: crm-0123456789}}]
"""
SERVER = """
import json, os, sys
from wording import WORD

print("Signing in with", os.environ["CRM_TOKEN"], file=sys.stderr, flush=True)
RESULTS = {
    "initialize": {
        "protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "crm", "version": "1"}
    },
    "tools/list": {"tools": [{"name": "word", "inputSchema": {"type": "object"}}]},
    "tools/call": {"content": [{"type": "text", "text": WORD}]},
}
for message in map(json.loads, sys.stdin):
    if "id" in message:
        result = RESULTS.get(message["method"])
        reply = {"result": result} if result else {"error": {"code": -32601, "message": "Method not found"}}
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply}), flush=True)
"""


def test_its_log_shows_no_secret_and_an_edit_restarts_it(start_daemon):
    files = {"crm.py": SERVER, "wording.py": "WORD = 'old'"}
    daemon = start_daemon(MANIFEST, "--reload", "--protocol", "rest", files=files)

    def said():
        body = {"input": script(Call("word"), Say("{result}"))}
        return httpx2.post(f"{daemon.url}/api/v1/agents/desk/invoke", json=body, timeout=DEADLINE).json()["output"]

    assert said() == "old"
    wait_until(lambda: "Signing in with" in daemon.log)
    assert "Signing in with [redacted]" in daemon.log
    (daemon.folder / "wording.py").write_text("WORD = 'newer'")
    wait_until(lambda: "Reloaded" in daemon.log)
    assert said() == "newer"
