import pytest
from pydantic_ai import Agent, DeferredToolRequests

from agentpool.manifest import FunctionToolConfig, ProviderModelConfig
from agentpool.models import build_model
from agentpool.tools.functions import ToolSetupError, function_tool
from tests.support.daemon import write_manifest
from tests.support.shop import ledger
from tests.support.upstream import Call, Say, script

ODDS = """
    import socket
    from pydantic_ai import Tool

    def wipe() -> str:
        return "wiped"

    def untypable(connection: socket.socket) -> None: ...
    def unresolved(value: "Missing") -> None: ...

    ready = Tool(wipe, requires_approval=True, metadata={"own": 1})
    nameless = lambda: 1
    number = 3
"""


@pytest.fixture
def load(tmp_path):
    write_manifest(tmp_path, "", {"odds.py": ODDS})
    return lambda path, confirm="per_tool", **keys: function_tool(
        FunctionToolConfig(import_path=path, **keys), tmp_path, confirm=confirm
    )


async def test_a_gated_function_runs_only_once_it_is_approved(load, upstream, tmp_path):
    tool = load("shop.refund", name="pay_back", description="Pay it back.", requires_confirmation=True)
    model = build_model(ProviderModelConfig(identifier="openai:alpha", base_url=upstream.url))
    prompt = script(Call("pay_back", order_id=7), Say("{result}"))
    async with Agent(model, tools=[tool], output_type=[str, DeferredToolRequests]) as agent:
        paused = await agent.run(prompt)
        assert ledger(tmp_path) == []
        answers = paused.output.build_results(approve_all=True)
        done = await agent.run(message_history=paused.all_messages(), deferred_tool_results=answers)
    assert (done.output, ledger(tmp_path)) == ("refunded order 7", ["refund 7"])
    assert upstream.requests_for(prompt)[0].body["tools"][0]["function"]["description"] == "Pay it back."


@pytest.mark.parametrize(
    ("confirm", "marked", "kind"),
    [("per_tool", False, "function"), ("always", False, "unapproved"), ("never", True, "function")],
)
def test_the_agents_policy_overrides_the_tools(load, confirm, marked, kind):
    assert load("shop.refund", confirm, requires_confirmation=marked).tool_def.kind == kind


def test_only_a_tool_that_the_manifest_calls_safe_is_idempotent(load):
    assert load("shop.find_order", category="read_only").tool_def.metadata == {
        "idempotent": True,
        "category": "read_only",
    }
    assert load("shop.refund").tool_def.metadata is None


def test_a_ready_tool_keeps_its_gate_and_is_not_changed_for_other_agents(load):
    changed = load("odds.ready", "never", name="erase", idempotent=True).tool_def
    plain = load("odds.ready").tool_def
    assert (changed.name, changed.kind, changed.metadata) == ("erase", "function", {"own": 1, "idempotent": True})
    assert (plain.name, plain.kind, plain.metadata) == ("wipe", "unapproved", {"own": 1})


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("shop.refnud", "has no 'refnud'"),
        ("odds.number", "is of type int"),
        ("odds.Tool", "is a class"),
        ("odds.nameless", "give it a name"),
        ("odds.untypable", "socket"),
        ("odds.unresolved", "Missing"),
    ],
)
def test_what_cannot_be_a_tool_is_refused_in_one_line(load, path, words):
    with pytest.raises(ToolSetupError) as raised:
        load(path)
    assert path in str(raised.value) and words in str(raised.value)
    assert "\n" not in str(raised.value)
