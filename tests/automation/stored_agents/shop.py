"""A manifest with a catalogue and several callers, and what a builder's model says of it."""

import uuid

from tests.rest_api.client import Api

SENTENCE = "Monitor payment errors and alert me if the error rate exceeds 5%"

MANIFEST = """
model_variants:
  house: {identifier: "openai:house", base_url: "${UPSTREAM_URL}"}
  other: {identifier: "openai:other", base_url: "${UPSTREAM_URL}"}
  costly: {identifier: "openai:costly", base_url: "${UPSTREAM_URL}"}
  large: {identifier: "openai:large", base_url: "${UPSTREAM_URL}"}
stored_agents: {models: [large, house, other], min_interval: 2s}
builder: {model: {identifier: "openai:builder", base_url: "${UPSTREAM_URL}"}}
catalogue:
  model_levels: {large: admin}
  tools:
    - {import_path: shop.refund, name: purge, category: admin, requires_confirmation: true}
    - {import_path: shop.slow_async, name: count_errors, category: read_only}
agents:
  desk:
    model: house
    tools:
      - {import_path: shop.find_order, category: read_only}
      - shop.refund
      - {import_path: shop.refund, name: erase, permission_level: admin}
      - {type: subagent}
  clerk:
    model: house
    tools: [{import_path: shop.refund, requires_confirmation: true}]
  echo: {type: python, import_path: classy.Echo}
server:
  drain_timeout: 0
  allow_private_urls: true
  auth:
    api_keys:
      - {key: key-of-boss, user: boss, workspace: shop, roles: [admin]}
      - {key: key-of-ann, user: ann, workspace: shop}
      - {key: key-of-bob, user: bob, workspace: shop}
      - {key: key-of-guest, user: guest, workspace: shop, roles: [basic]}
      - {key: key-of-site, user: site, workspace: shop, agents: [clerk]}
      - {key: key-of-local, user: local}
      - {key: key-of-rival, user: ann, workspace: elsewhere, roles: [admin]}
"""

CLASS_AGENT = """
from pydantic import BaseModel

from agentpool import GraphAgent, GraphBuilder


class Talk(BaseModel):
    text: str
    output: str = ""


class Echo(GraphAgent[Talk]):
    '''Says things.'''

    def build_graph(self):
        return GraphBuilder(self.name).add_node("ask", self.ask)

    async def ask(self, state, ctx):
        return {"output": await ctx.complete(state.text, model="house")}
"""

DESIGN = {
    "name": "payment-monitor",
    "description": "Watches the share of payments that fail.",
    "system_prompt": "Count the errors, and give error_rate in percent.",
    "tools": ["count_errors"],
    "cron": "*/15 * * * *",
    "alert": {"metric": "error_rate", "operator": "gt", "threshold": 5},
    "suggested_query": "Check the payment error rate.",
}


class UserApi(Api):
    def __init__(self, daemon, user):
        super().__init__(daemon, {"authorization": f"Bearer key-of-{user}"})

    def create(self, expect=201, **definition):
        """Store an agent, under a new name unless one is given. Return its name, or else the refusal."""
        definition = {"name": f"agent-{uuid.uuid4().hex[:8]}", **definition}
        answer = self.send("POST", "/agents", expect, json=definition).json()
        return answer["agent"]["name"] if expect == 201 else answer["detail"]

    def listed(self):
        return {agent["name"]: agent for agent in self.get("/agents", limit=100)["items"]}
