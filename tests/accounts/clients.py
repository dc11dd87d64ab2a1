"""A shop's pool in this process, and HTTP clients of its app."""

import json

import httpx2
import pytest

from agentpool_server.app import assemble, create_protocol_routes
from tests.security.team import JWT_SECRET
from tests.support.upstream import Call, Say, script

MANIFEST = f"""
model_variants:
  house: {{identifier: "openai:desk", base_url: "${{UPSTREAM_URL}}", price: {{input: 1, output: 1}}}}
agents:
  desk:
    model: house
    tools:
      - {{import_path: shop.refund, requires_confirmation: true}}
      - {{import_path: shop.slow_async, name: file_note, approver_role: finance}}
  vault: {{model: house, tools: [{{type: user_memory}}]}}
teams:
  panel: {{mode: sequential, members: [vault, desk]}}
server:
  drain_timeout: 0
  rate_limits: {{failed_auth: 10000/minute}}
  auth:
    jwt: {{secret: {JWT_SECRET}, issuer: us, audience: agentpool}}
    api_keys:
      - {{key: boss-key, user: boss, workspace: shop, roles: [admin, finance], can_name_end_users: true}}
      - {{key: deputy-key, user: deputy, workspace: shop, roles: [admin],
          agents: [desk], can_approve: false, budget: 5/day}}
      - {{key: rival-key, user: ann, workspace: elsewhere, roles: [admin]}}
      - {{key: clerk-key, user: clerk, workspace: shop, roles: [finance]}}
      - {{key: ann-key, user: ann, workspace: shop}}
      - {{key: bob-key, user: bob, workspace: shop}}
"""
REFUND = script(Call("refund", order_id=7), Say("{result}"))

postgres_in_soak = pytest.mark.parametrize(
    "new_store", ["sqlite", pytest.param("postgres", marks=pytest.mark.soak)], indirect=True
)


def note_of(text):
    """A prompt whose tool call holds the text, and waits for the role `finance`."""
    return script(Call("file_note", key=text), Say("{result}"))


class Client:
    """Sends requests with one credential. A path is below `/api/v1` unless it starts with `/v1`."""

    def __init__(self, app, key, end_user=None):
        self._app = app
        self._headers = {"authorization": f"Bearer {key}"} | ({} if end_user is None else {"x-end-user": end_user})

    async def send(self, method, path, status=200, **options):
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(self._app), headers=self._headers) as http:
            prefix = "" if path.startswith("/v1") else "/api/v1"
            response = await http.request(method, f"http://localhost{prefix}{path}", **options)
        assert response.status_code == status, response.text
        return response

    async def get(self, path, status=200, /, **params):
        return (await self.send("GET", path, status, params=params)).json()

    async def items(self, path, /, **params):
        return (await self.get(path, **params))["items"]

    async def post(self, path, status=200, /, **body):
        return json.loads((await self.send("POST", path, status, json=body)).content or "null")

    async def delete(self, path, status=204):
        return await self.send("DELETE", path, status)

    async def invoke(self, text, status=200, agent="desk", **body):
        return await self.post(f"/agents/{agent}/invoke", status, input=text, **body)


class Shop:
    """`shop.ann` is the client with the manifest's key `ann-key`."""

    def __init__(self, pool):
        self.pool = pool
        self._app = assemble(pool, create_protocol_routes(pool, ["rest", "openai"]), allow_anonymous=False)

    def __getattr__(self, name):
        return self.client(f"{name}-key")

    def client(self, key, end_user=None):
        return Client(self._app, key, end_user)

    async def new_key(self, user, **rights):
        return await self.boss.post("/keys", 201, user=user, **rights)
