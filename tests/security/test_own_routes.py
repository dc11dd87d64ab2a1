"""An agent's custom route acts as the caller of that route."""

import httpx2

from agentpool import AgentPool
from agentpool_server import create_app
from tests.security.team import KEYS, bearer
from tests.support.daemon import write_manifest

MANIFEST = f"server: {{auth: {{api_keys: [{{key: {KEYS['ann']}, user: ann, workspace: shop, agents: [desk]}}]}}}}"
API = """
from starlette.responses import PlainTextResponse
from starlette.routing import Route

async def ask(request):
    return PlainTextResponse((await request.state.pool[request.path_params["node"]].run("Hi")).content)

routes = [Route("/ask/{node}", ask)]
"""


async def test_a_run_started_by_an_agents_route_belongs_to_the_routes_caller(tmp_path):
    files = {"desk/agent.yml": "model: scripted", "desk/api.py": API, "vault/agent.yml": "model: scripted"}
    write_manifest(tmp_path, MANIFEST, files)
    async with AgentPool(tmp_path, db="memory") as pool:
        transport = httpx2.ASGITransport(create_app(pool, protocols=["rest"]))
        async with httpx2.AsyncClient(transport=transport, base_url="http://localhost/api/v1") as http:
            http.headers.update(bearer("ann"))
            statuses = [(await http.get(f"/agents/desk/ask/{node}")).status_code for node in ("desk", "vault")]
            assert statuses == [200, 404]
            assert len((await http.get("/sessions")).json()["items"]) == 1
