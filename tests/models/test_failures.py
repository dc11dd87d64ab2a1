import json

import httpx2
import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, UsageLimits
from pydantic_ai.exceptions import AgentRunError, UserError

from agentpool.manifest import FallbackModelConfig, ProviderModelConfig
from agentpool.models import build_model, describe_failure
from tests.support.daemon import free_port
from tests.support.shop import find_order
from tests.support.upstream import Call, Cut, Die, ErrorChunk, Hold, HttpError, Output, Raw, Say, script


class Verdict(BaseModel):
    ok: bool


async def failure_of(run):
    with pytest.raises((AgentRunError, ExceptionGroup)) as raised:
        await run
    failure = describe_failure(raised.value)
    assert "https://" not in failure.message and "\n" not in failure.message
    return failure.code, failure.message


@pytest.mark.parametrize(
    ("step", "code", "words"),
    [
        (HttpError(500, "out of memory"), "model_unavailable", "failed (HTTP 500): out of memory."),
        (HttpError(429, "slow down"), "model_rate_limited", "is rate limited (HTTP 429): slow down."),
        (
            HttpError(401, "bad key hunter2"),
            "model_refused",
            "did not accept the API key (HTTP 401); set the model's `api_key`.",
        ),
        (HttpError(400, "sk-abcdefghijkl is odd"), "model_refused", "refused the request (HTTP 400): [hidden] is odd."),
        (Cut(), "model_misbehaved", "ended its stream before the answer was complete."),
        (Die(), "model_unavailable", "lost its connection."),
        (ErrorChunk(message="overloaded"), "model_unavailable", "failed: overloaded."),
        (Raw(), "model_misbehaved", "sent an answer that cannot be read."),
        (Raw("data: {broken\n\n"), "model_misbehaved", "sent an answer that cannot be read."),
    ],
)
async def test_a_failure_of_the_upstream_has_a_code_and_a_sentence(ask, step, code, words):
    assert await failure_of(ask(script(step))) == (code, f"The model 'alpha' {words}")


async def test_an_upstream_that_is_down_is_unavailable(ask, model_config):
    config = model_config(base_url=f"http://127.0.0.1:{free_port()}/v1")
    assert await failure_of(ask("hi", config)) == ("model_unavailable", "The model 'alpha' cannot be reached.")


async def test_an_upstream_that_falls_silent_times_out(ask, model_config):
    failure = await failure_of(ask(script(Hold()), model_config(timeout=0.5)))
    assert failure == ("model_unavailable", "The model 'alpha' did not answer in time.")


async def test_a_missing_finish_reason_can_be_allowed(ask, model_config):
    assert (await ask(script(Cut("all of it")), model_config(require_finish_reason=False))).output == "all of it"


RESPONSE = {"id": "r", "object": "response", "created_at": 1, "model": "alpha", "output": [], "status": "in_progress"}
RESPONSES_EVENTS = [
    {"type": "response.created", "sequence_number": 0, "response": RESPONSE},
    {"type": "response.output_text.delta", "sequence_number": 1, "item_id": "m", "content_index": 0, "delta": "text"},
    {"type": "response.completed", "sequence_number": 2, "response": {**RESPONSE, "status": "completed"}},
]
MESSAGE = {"id": "m", "model": "alpha", "content": [], "usage": {"input_tokens": 1, "output_tokens": 0}}
ANTHROPIC_EVENTS = [
    {"type": "message_start", "message": MESSAGE},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "text"}},
    {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 1}},
]


@pytest.mark.parametrize(
    ("keys", "events"),
    [({"api_type": "responses"}, RESPONSES_EVENTS), ({"identifier": "anthropic:alpha"}, ANTHROPIC_EVENTS)],
)
async def test_responses_and_anthropic_streams_fail_without_their_closing_event(
    ask, model_config, upstream, keys, events
):
    def serving(events):
        stream = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
        return model_config(base_url=upstream.canned(stream), api_key="key", **keys)

    assert (await ask("hi", serving(events))).output == "text"
    failure = await failure_of(ask("hi", serving(events[:-1])))
    assert failure == ("model_misbehaved", "The model 'alpha' ended its stream before the answer was complete.")


async def test_a_fallback_that_runs_out_names_every_failure(ask, model_config):
    config = FallbackModelConfig(models=(model_config(), model_config(identifier="openai:beta")))
    code, message = await failure_of(ask(script(alpha=[HttpError(401)], beta=[HttpError(503)]), config))
    assert code == "model_unavailable"
    assert "'alpha' did not accept the API key" in message and "'beta' failed (HTTP 503)" in message


async def test_output_that_is_never_valid_is_the_models_fault(ask):
    assert (await ask(script(Say("prose"), Output({"ok": True})), output_type=Verdict)).output.ok
    code, _ = await failure_of(ask(script(Output({"ok": []}), Output({})), output_type=Verdict))
    assert code == "model_misbehaved"


async def test_a_usage_limit_is_named(model_config):
    async with Agent(build_model(model_config()), tools=[find_order]) as agent:
        run = agent.run(script(Call("find_order", order_id=1)), usage_limits=UsageLimits(request_limit=1))
        code, message = await failure_of(run)
    assert code == "limit_exceeded"
    assert "request_limit of 1" in message


def test_only_errors_of_models_are_described():
    assert describe_failure(ExceptionGroup("", [httpx2.ReadError("reset")])).code == "model_unavailable"
    assert describe_failure(UserError("No such thing.")).code == "misconfigured"
    assert describe_failure(ValueError("from a tool")) is None


async def test_a_request_that_cannot_be_sent_says_why_in_the_manifests_words(upstream):
    model = build_model(ProviderModelConfig(identifier="openai:gpt-6-luna", base_url=upstream.url))
    async with Agent(model, tools=[find_order]) as agent:
        code, message = await failure_of(agent.run("Where is order 7?"))
    assert code == "model_refused" and "`api_type: responses`" in message and "`thinking: false`" in message
