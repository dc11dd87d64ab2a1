"""The lists of skills and MCP servers."""

import sys

import httpx2

from agentpool import AgentPool
from agentpool_server import create_app
from tests.protocols.opencode.client import Client
from tests.support.daemon import write_manifest

BOSS, INTERN = "boss-0123456789abcdef0123456789", "intern-0123456789abcdef0123456789"

MANIFEST = """
server:
  auth:
    api_keys: [{key: "${BOSS}", user: ada}, {key: "${INTERN}", user: bob, agents: [clerk]}]
agents:
  clerk: {model: scripted}
  desk:
    model: scripted
    tools: [{type: skills}]
    mcp_servers:
      - {type: stdio, name: shop, command: "${PYTHON}", args: [mcp_server.py]}
      - {type: stdio, name: gone, command: ./missing}
"""


async def test_a_caller_sees_the_skills_and_mcp_servers_of_its_own_agents(tmp_path, contract, monkeypatch):
    for name, value in {"BOSS": BOSS, "INTERN": INTERN, "PYTHON": sys.executable}.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "skills/tides").mkdir(parents=True)
    (tmp_path / "skills/tides/SKILL.md").write_text("---\ndescription: Reads tide tables\n---\nLook at the moon.")
    async with AgentPool(write_manifest(tmp_path, MANIFEST), db="memory") as pool:
        transport = httpx2.ASGITransport(create_app(pool))
        async with httpx2.AsyncClient(transport=transport, base_url="http://127.0.0.1/opencode") as http:
            client = Client(http, contract)
            http.auth = ("opencode", BOSS)
            assert {name: server["status"] for name, server in (await client.get("/mcp")).items()} == {
                "shop": "connected",
                "gone": "failed",
            }
            [skill] = await client.get("/skill")
            assert skill == {
                "name": "tides",
                "description": "Reads tide tables",
                "location": "skill://tides/SKILL.md",
                "content": "Look at the moon.",
            }
            assert (await client.get("/api/skill"))["data"] == [skill]
            http.auth = ("opencode", INTERN)
            assert (await client.get("/mcp"), await client.get("/skill")) == ({}, [])
