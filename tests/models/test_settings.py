"""A model's setting reaches its provider, or is an error at load."""

import pytest

from agentpool import AgentPool, ManifestError
from tests.models.stand_ins import desk

FIVE_MINUTES, ONE_HOUR = ({"type": "ephemeral", "ttl": ttl} for ttl in ("5m", "1h"))
VERSIONED = {"default": "v2", "versions": {"v2": {"settings": {"top_k": 7, "thinking": "low"}}}}


@pytest.mark.parametrize(
    ("keys", "sent"),
    [
        ({"top_k": 20, "extra_body": {"min_p": 0.1}}, {"top_k": 20, "min_p": 0.1}),
        ({"top_k": 20, "api": "responses"}, {"top_k": 20}),
        (
            {"top_k": 20, "thinking": "low", "identifier": "ollama:m", "api_type": None},
            {"top_k": 20, "reasoning_effort": "low"},
        ),
        ({"thinking": "high"}, {"reasoning_effort": "high"}),
        ({"thinking": True}, {"reasoning_effort": "medium"}),
        ({"thinking": False}, {"reasoning_effort": "none"}),
        ({"thinking": "high", "api": "responses"}, {"reasoning": {"effort": "high"}}),
        ({"reasoning_effort": "max"}, {"reasoning_effort": "max"}),
        ({"agent": {"prompt_versions": VERSIONED}}, {"top_k": 7, "reasoning_effort": "low"}),
    ],
)
async def test_a_setting_is_sent_with_every_request(keys, sent):
    async with desk(**keys) as (agent, provider):
        await agent.run("hi")
        await agent.run("again")
    assert [{key: request.body.get(key) for key in sent} for request in provider.requests] == [sent, sent]


@pytest.mark.parametrize(
    ("identifier", "keys", "words"),
    [
        ("openai:gpt-6-luna", {"top_k": 5}, "takes no 'top_k'"),
        ("openai:gpt-6-luna", {"seed": 5}, "takes no 'seed'; remove that, or set api_type: chat"),
        ("openai:gpt-4o", {"thinking": "high"}, "takes no 'thinking'"),
        ("openai:gpt-4o", {"cache_messages": True}, "takes no 'cache_messages'"),
        ("anthropic:claude-sonnet-5-5", {"presence_penalty": 1}, "takes no 'presence_penalty'"),
        ("google:gemini-3-pro", {"extra_body": {"a": 1}}, "takes no 'extra_body'"),
    ],
)
def test_a_setting_that_cannot_be_sent_is_an_error_at_load(identifier, keys, words):
    with pytest.raises(ManifestError, match=words):
        AgentPool({"agents": {"a": {"model": {"identifier": identifier, "api_key": "key", **keys}}}}, db="memory")


def test_a_prompt_versions_setting_that_cannot_be_sent_is_an_error_at_load():
    agent = {"model": {"identifier": "openai:gpt-6-luna", "api_key": "key"}, "prompt_versions": VERSIONED}
    with pytest.raises(ManifestError, match="takes no 'top_k'"):
        AgentPool({"agents": {"a": agent}}, db="memory")


@pytest.mark.parametrize(
    ("keys", "marks"),
    [
        ({}, [FIVE_MINUTES] * 3),
        ({"cache_tool_definitions": False}, [None, FIVE_MINUTES, FIVE_MINUTES]),
        ({"cache_instructions": False, "cache_messages": False}, [FIVE_MINUTES, None, None]),
        ({"cache_instructions": "1h"}, [ONE_HOUR, ONE_HOUR, FIVE_MINUTES]),
    ],
)
async def test_anthropic_caches_tools_prompt_and_history(keys, marks):
    agent = {"system_prompt": "Be brief.", "tools": [{"type": "plan"}]}
    async with desk(api="anthropic", agent=agent, **keys) as (node, provider):
        await node.run("hi")
    body = provider.requests[0].body
    blocks = [body["tools"][-1], body["system"][-1], body["messages"][-1]["content"][-1]]
    assert [block.get("cache_control") if isinstance(block, dict) else None for block in blocks] == marks
