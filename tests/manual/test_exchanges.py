"""What the manual shows of a pool's exchanges with other servers."""

import json

import pytest
from google.protobuf.json_format import MessageToDict

from agentpool import AgentPool, AnswerNeeded
from tests.adapters.remote.servers import Executor, a2a_mount, app_of, data, served
from tests.manual.examples import assert_shows, examples
from tests.operation.receiver import receiving
from tests.support.daemon import write_manifest
from tests.support.tool_calls import result_of
from tests.support.upstream import Call, Say, script

TEAM = """
model_variants:
  house: {identifier: "openai:gpt-6-luna", base_url: "${UPSTREAM_URL}", thinking: false}
agents:
  researcher: {model: house, tools: [shop.find_order]}
  writer: {model: house}
teams:
  brief: {mode: sequential, members: [researcher, writer]}
"""
ORDERS = """
openapi: 3.1.0
info: {title: Shop, version: "1"}
paths:
  /orders:
    post:
      operationId: order
      requestBody:
        content:
          application/json:
            schema:
              type: object
              properties:
                lines: {type: array, items: {type: object, properties: {count: {type: integer}}}}
      responses: {201: {description: Made}}
"""


def drawn(spans, span):
    """The lines of the tree from this span down."""
    children = sorted((s for s in spans if s.parent_span_id == span.span_id), key=lambda s: s.start_time_unix_nano)
    yield span.name
    for child in children:
        first, rest = ("└─ ", "   ") if child is children[-1] else ("├─ ", "│  ")
        yield from ((rest if number else first) + line for number, line in enumerate(drawn(spans, child)))


async def test_a_teams_trace_is_the_tree_that_is_shown(tmp_path):
    with receiving() as receiver:
        tracing = examples("observability", "yaml")[0].replace("http://127.0.0.1:4318", receiver.url)
        async with AgentPool(write_manifest(tmp_path, TEAM + tracing), db="memory") as pool:
            await pool["brief"].run(script(Call("find_order", order_id=7), Say("It has shipped.")))
    [root] = [span for span in receiver.spans if not span.parent_span_id]
    assert_shows(examples("observability", "text")[1], "\n".join(drawn(receiver.spans, root)))


async def test_an_apis_tool_words_a_mistake_as_shown(tmp_path):
    manifest = """
    agents:
      desk:
        model: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}"}
        tools: [{type: openapi, spec: orders.yml, base_url: "${UPSTREAM_URL}"}]
    """
    async with AgentPool(write_manifest(tmp_path, manifest, {"orders.yml": ORDERS}), db="memory") as pool:
        refusal = await result_of(pool, Call("order", lines=[{"count": "two"}]))
    assert_shows(examples("mcp-tools", "text")[0], refusal.content)


class Asking(Executor):
    """Sends the manual's data part, and then repeats the one that it gets."""

    async def work(self, context, task):
        if not context.current_task:
            part = data(json.loads(examples("external-agents", "json")[0]))
            return await task.requires_input(task.new_agent_message([part]))
        [answer] = [MessageToDict(part.data) for part in context.message.parts if part.HasField("data")]
        await task.add_artifact([data(answer)])
        return await task.complete()


async def test_an_a2a_agent_asks_for_an_approval_with_the_part_that_is_shown():
    def build(url):
        mount, close = a2a_mount(url, "/desk", Asking())
        return app_of([mount], close)

    with served(build) as url:
        async with AgentPool({"agents": {"desk": {"type": "a2a", "url": f"{url}/desk"}}}, db="memory") as pool:
            with pytest.raises(AnswerNeeded) as waiting:
                await pool["desk"].run("Refund order 7")
            [approval] = waiting.value.interrupts
            assert (approval.kind, approval.tool, approval.arguments) == ("approval", "refund", {"order_id": 7})
            assert (await pool.approve(approval.id)).content == {"id": "a1", "approved": True}
