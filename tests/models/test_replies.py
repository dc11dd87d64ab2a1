"""Replies as providers, compatible servers and gateways really send them, read through a pool."""

import json
import random
from contextlib import asynccontextmanager

import pytest

from agentpool import AgentPool
from agentpool.events import RunCompleted, RunFailed, RunWaiting
from tests.models.lowlevel.formats import FORMATS, model
from tests.support.provider import Provider, Reply, called, chunks, refusal, said
from tests.support.runs import events_of, outcome_of, submit, text_in
from tests.support.upstream import USAGE, chunk

RAN = []
JSON = {"content-type": "application/json"}
TWICE = {"retry": {"attempts": 2, "initial_delay": 0.001}}


async def refund(order: int = 0, note: dict | None = None) -> str:
    """Refund an order."""
    RAN.append(("refund", order, note))
    return "refunded"


async def refund_all() -> str:
    """Refund every order."""
    RAN.append(("refund_all", 0, None))
    return "refunded"


@pytest.fixture(autouse=True)
def nothing_ran():
    RAN.clear()


def manifest(config, **keys):
    return {"agents": {"desk": {"model": config, "tools": [f"{__name__}.refund", f"{__name__}.refund_all"], **keys}}}


@asynccontextmanager
async def desk(*replies, api="chat", path="relay", **keys):
    """With a fallback model, an agent reads its stream through pydantic-ai."""
    with Provider(*replies) as server:
        config = model(api, server.url, **keys)
        config = config if path == "relay" else {"type": "fallback", "models": [config, refusing(server)]}
        async with AgentPool(manifest(config), db="memory") as pool:
            yield pool, server


def refusing(server):
    return model("chat", server.url.replace("http:", "https:"), identifier="openai:spare")


async def ending(pool, prompt="Hi.", **fields):
    return await outcome_of(pool, await submit(pool, prompt, **fields))


def stream(*items):
    return Reply(chunks(*items) + "data: [DONE]\n\n")


def in_format(api, answer, *replacements):
    body = b"".join(FORMATS[api](answer, "refund")).decode()
    for old, new in replacements:
        assert old in body
        body = body.replace(old, new)
    return Reply(body)


def delta(index=None, id=None, name=None, arguments=None):
    function = {key: value for key, value in {"name": name, "arguments": arguments}.items() if value is not None}
    fields = {"index": index, "id": id, "type": "function", "function": function}
    return {key: value for key, value in fields.items() if value is not None}


def calls(*deltas, reason="tool_calls"):
    return stream(*(chunk(tool_calls=[item]) for item in deltas), chunk(reason))


# Finish reasons

HALF = [("text", ["Half ", "an ans"])]
BROKEN_OFF = {
    **{
        reason: ("chat", in_format("chat", HALF, ('"stop"', f'"{reason}"')))
        for reason in ("error", "abort", "insufficient_system_resource", "network_error", "MALFORMED_FUNCTION_CALL")
    },
    "without a delta": ("chat", stream(chunk(content="Half"), {"choices": [{"index": 0, "finish_reason": "error"}]})),
    "then stop": ("chat", stream(chunk(content="Half"), chunk("abort"), chunk("stop"))),
    "without text": ("chat", stream(chunk("error"))),
    "after a call": ("chat", calls(delta(0, "a", "refund", '{"order": 1}'), reason="abort")),
    "responses failed": ("responses", in_format("responses", HALF, ("completed", "failed"))),
    "responses cancelled": ("responses", in_format("responses", HALF, ('"completed"', '"cancelled"'))),
    "anthropic": ("anthropic", in_format("anthropic", HALF, ("end_turn", "error"))),
}


@pytest.mark.sample("path")
@pytest.mark.parametrize("path", ["relay", "stream"])
@pytest.mark.parametrize("case", BROKEN_OFF)
async def test_an_answer_that_was_broken_off_is_retried_and_then_fails(case, path):
    api, reply = BROKEN_OFF[case]
    whole = in_format(api, [("text", ["Whole."])])
    async with desk(reply, whole, reply, api=api, path=path, resilience=TWICE) as (pool, server):
        retried, failed = await ending(pool), await ending(pool)
    assert (type(retried), retried.reply.text) == (RunCompleted, "Whole.")
    assert (type(failed), failed.error.code) == (RunFailed, "model_unavailable")
    assert "finish reason" in failed.error.message
    assert (len(server.requests), RAN) == (4, [])


async def test_a_response_that_is_incomplete_for_no_known_reason_fails():
    async with desk(in_format("responses", HALF, ("completed", "incomplete")), api="responses") as (pool, _):
        assert type(await ending(pool)) is RunFailed


@pytest.mark.parametrize("reason", ["OTHER", "MALFORMED_FUNCTION_CALL", "LANGUAGE"])
async def test_a_gemini_answer_that_was_broken_off_fails(reason):
    candidate = {"content": {"role": "model", "parts": [{"text": "Half"}]}, "finishReason": reason}
    reply = Reply(f"data: {json.dumps({'candidates': [candidate], 'modelVersion': 'gemini-3-pro'})}\n\n")
    async with desk(reply, identifier="google:gemini-3-pro", api_type=None) as (pool, _):
        assert reason in (await ending(pool)).error.message


async def test_a_broken_off_answer_fails_when_it_is_not_streamed(ask, model_config):
    with Provider(completion({"content": "Half"}, "abort")) as server, pytest.raises(Exception, match="'abort'"):
        await ask("Hi.", model_config(base_url=server.url), stream=False)


@pytest.mark.parametrize(
    ("reason", "stop_reason"),
    [("eos_token", "finished"), ("end_turn", "finished"), ("model_length", "max_tokens"), ("SAFETY", "refusal")],
)
async def test_other_words_for_an_ending_keep_their_meaning(reason, stop_reason):
    async with desk(stream(chunk(content="Text"), chunk(reason))) as (pool, _):
        assert (await ending(pool)).reply.stop_reason == stop_reason


# Overflows

OVERFLOWS = [
    (400, "The input token count (1200000) exceeds the maximum number of tokens allowed (1048576)."),
    (400, "Input token count exceeds the limit."),
    (400, "The input (9000 tokens) is longer than the model's context length (8192 tokens)."),
    (400, "litellm.BadRequestError: AnthropicException - prompt is too long: 210000 tokens > 200000 maximum"),
    (400, "Input is too long for requested model."),
    (400, "This model's maximum prompt length is 131072 but the request contains 537812 tokens."),
    (400, "The decoder prompt (length 9000) is longer than the maximum model length of 8192."),
    (400, "Your input exceeds the context window of this model."),
    (400, "Your request exceeded model token limit: 131072"),
    (400, "Range of input length should be [1, 30720]"),
    (400, "Unable to submit request because the input token count is 1200000 but model only supports up to 1048576."),
    (400, "Prompt exceeds max length"),
    (400, "max_tokens must be at least 1, got -53."),
    (500, "the request exceeds the available context size, try increasing it"),
    (500, "Context size has been exceeded."),
    (413, ""),
]


@pytest.mark.sample(size=4)
@pytest.mark.parametrize(("status", "words"), OVERFLOWS)
async def test_an_overflow_compacts_the_session(status, words):
    def reply(request):
        if "Next." in request.prompt and "tide " * 50 in json.dumps(request.messages):
            return refusal(status, words) if words else Reply("<html>nginx</html>", status, {})
        return said("Short.") if request.body.get("stream") else completion({"content": "Short."})

    async with desk(reply) as (pool, _):
        first = await submit(pool, "tide " * 2000)
        await outcome_of(pool, first)
        assert type(await ending(pool, "Next.", session=first.session_id)) is RunCompleted


@pytest.mark.parametrize("words", ["Request too large for m on tokens per min (TPM)", "Too many tokens, please wait."])
async def test_a_rate_limit_is_not_an_overflow(words):
    async with desk(said("Hi."), refusal(429, words)) as (pool, server):
        first = await submit(pool, "tide " * 2000)
        await outcome_of(pool, first)
        assert (await ending(pool, "Next.", session=first.session_id)).error.code == "model_rate_limited"
    assert len(server.requests) == 2


# Tool calls

ONE = '{"order": 8}'
SPLITS = {
    "name last": [delta(0, "a", None, ONE), delta(0, None, "refund")],
    "name in pieces": [delta(0, "a", "ref"), delta(0, None, "und"), delta(0, None, None, ONE)],
    "id last": [delta(0, None, "refund", ONE), delta(0, "a")],
    "two indexes": [delta(0, "a", "refund", ONE), delta(1, "a", "refund", '{"order":8}')],
    "two indexes, one empty": [delta(0, "a", "refund", ""), delta(1, "a", "refund", ONE)],
    "two indexes, one partial": [delta(0, "a", "refund", ONE[:5]), delta(1, "a", "refund", ONE)],
    "repeated whole": [delta(0, "a", "refund", ONE)] * 2,
    "arguments repeated": [delta(0, "a", "refund", ONE), delta(0, None, None, ONE)],
    "name repeated after": [delta(0, "a", "refund", ONE), delta(0, None, "refund", "")],
    "placeholder": [delta(0, "a", "refund", "{}"), delta(0, None, None, ONE)],
    "trailing placeholder": [delta(0, "a", "refund", ONE), delta(0, None, None, "{}")],
    "an object": [delta(0, "a", "refund", {"order": 8})],
    "arguments at another index": [delta(2, "a", "refund"), delta(1, None, None, ONE)],
}


@pytest.mark.parametrize("identifier", ["openai:m", "ollama:qwen3"])
async def test_a_call_runs_once_however_it_is_split(identifier):
    async with desk(identifier=identifier, api_type=None) as (pool, server):
        for case, deltas in SPLITS.items():
            server.replies[:], RAN[:] = [calls(*deltas), said("Done.")], []
            assert type(await ending(pool)) is RunCompleted, case
            assert RAN == [("refund", 8, None)], case


async def test_a_call_that_the_token_limit_cut_before_its_arguments_does_not_run():
    async with desk(calls(delta(0, "a", "refund", ""), reason="length"), said("Done.")) as (pool, _):
        await ending(pool)
    assert RAN == []


async def test_a_call_without_a_name_fails_the_run():
    async with desk(calls(delta(0, "a", None, ONE))) as (pool, _):
        assert "without a name" in (await ending(pool)).error.message


async def test_a_call_that_is_listed_twice_in_a_whole_reply_runs_once(ask, model_config):
    twice = completion({"tool_calls": [delta(None, "a", "refund", ONE)] * 2}, "tool_calls")
    with Provider(twice, completion({"content": "Done."})) as server:
        await ask("Hi.", model_config(base_url=server.url), stream=False, tools=[refund])
    assert RAN == [("refund", 8, None)]


def cut(rng, text):
    ends = sorted({len(text), *(rng.randint(1, len(text)) for _ in range(rng.randint(0, 5)))})
    return [text[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def random_split(rng):
    """Some calls, and the chunks in which a server with random habits sends them."""
    notes = [None, {"order": {"order": 1}}, {"text": 'a "}{" é'}]
    wanted = [("refund", order, rng.choice(notes)) for order in range(1, rng.randint(2, 4))]
    if rng.random() < 0.3:
        wanted.insert(rng.randint(0, len(wanted)), ("refund_all", 0, None))
    indexes = rng.choice(["own", "own", "zero", "none", "growing"])
    ids = rng.choice(["first", "every", "fresh", "none", "shared"])
    # A late name is only unambiguous if something else says where its call began.
    late = ["last"] if indexes == "own" or ids in ("first", "every") else []
    names = rng.choice(["first", "every", *late, *(["pieces"] if ids != "fresh" and indexes != "growing" else [])])
    habit = rng.choice(["pieces", "pieces", "whole", "snapshots", "placeholder", "again", "twice"])
    if indexes == "growing" or ids == "fresh":
        habit, names = rng.choice(["pieces", "whole"]), "first"
    groups, counter = [], iter(range(1000))
    for place, (name, order, note) in enumerate(wanted):
        text = json.dumps({"order": order, "note": note} if order else {}, ensure_ascii=rng.random() < 0.5)
        pieces = [text] if habit == "whole" else cut(rng, text)
        if habit == "snapshots":
            pieces = ["".join(pieces[: end + 1]) for end in range(len(pieces))]
        elif order and habit in ("placeholder", "again") and (ids == "every" or names != "every"):
            pieces = ["{}", *pieces] if habit == "placeholder" else [*pieces, text]
        pairs = {
            "first": [(name, ""), *((None, piece) for piece in pieces)],
            "every": [(name, piece) for piece in pieces],
            "last": [*((None, piece) for piece in pieces), (name, None)],
            "pieces": [*((piece, None) for piece in cut(rng, name)), *((None, piece) for piece in pieces)],
        }[names]
        group = []
        for step, pair in enumerate(pairs):
            index = {"own": place, "zero": 0, "none": None, "growing": next(counter)}[indexes]
            first = {"first": f"c{place}", "shared": "c"}.get(ids) if step == 0 else None
            group.append(delta(index, {"every": f"c{place}", "fresh": f"c{next(counter)}"}.get(ids, first), *pair))
        if habit == "twice" and ids in ("first", "every"):
            group.append(delta(place + 10, f"c{place}", name, text))
        groups.append(group)
    deltas = []
    while groups:
        group = rng.choice(groups) if indexes == "own" else groups[0]
        deltas.append(group.pop(0))
        groups = [rest for rest in groups if rest]
    batches = []
    while deltas:
        size = rng.choice([1, 1, 1, 3])
        batches.append(chunk(tool_calls=deltas[:size]))
        del deltas[:size]
    return wanted, [*batches, chunk(rng.choice(["tool_calls", "stop"]))]


@pytest.mark.parametrize(
    "seeds", [range(20), pytest.param(range(20, 200), marks=pytest.mark.soak)], ids=["few", "many"]
)
async def test_however_a_provider_splits_calls_over_deltas_the_same_calls_run(seeds):
    async with desk() as (pool, server):
        for seed in seeds:
            wanted, items = random_split(random.Random(seed))
            server.replies[:], RAN[:] = [stream(*items), said("Done.")], []
            assert type(await ending(pool)) is RunCompleted, seed
            assert sorted(RAN, key=lambda call: call[1]) == sorted(wanted, key=lambda call: call[1]), seed
            assert server.requests[-1].results == ["refunded"] * len(wanted), seed


# One JSON reply in place of a stream


def completion(message, reason="stop"):
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": reason}
    body = {"id": "1", "object": "chat.completion", "created": 1, "model": "m", "choices": [choice], "usage": USAGE}
    return Reply(json.dumps(body), headers=JSON)


def whole_replies(api):
    if api == "chat":
        both = [delta(None, f"c{order}", "refund", json.dumps({"order": order})) for order in (1, 2)]
        return [completion({"tool_calls": both}, "tool_calls"), completion({"content": "Done."}, None)]
    usual = {"id": "r", "model": "m", "usage": {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}}
    if api == "responses":
        call = {"type": "function_call", "name": "refund"}
        both = [call | {"id": f"f{n}", "call_id": f"c{n}", "arguments": json.dumps({"order": n})} for n in (1, 2)]
        text = [{"type": "message", "id": "t", "content": [{"type": "output_text", "text": "Done."}]}]
        bodies = [{"object": "response", "created_at": 1, "status": "completed", "output": o} for o in (both, text)]
    else:
        both = [{"type": "tool_use", "id": f"c{n}", "name": "refund", "input": {"order": n}} for n in (1, 2)]
        bodies = [{"type": "message", "content": blocks} for blocks in (both, [{"type": "text", "text": "Done."}])]
    return [Reply(json.dumps(usual | body, indent=1), headers=JSON) for body in bodies]


@pytest.mark.sample(size=3)
@pytest.mark.parametrize("content_type", ["application/json", "text/event-stream"])
@pytest.mark.parametrize("api", FORMATS)
async def test_one_json_reply_in_place_of_a_stream_is_read(api, content_type):
    replies = [Reply(reply.body, headers={"content-type": content_type}) for reply in whole_replies(api)]
    async with desk(*replies, api=api) as (pool, _):
        events = await events_of(pool, await submit(pool, "Hi."))
    assert (type(events[-1]), text_in(events)) == (RunCompleted, "Done.")
    assert RAN == [("refund", 1, None), ("refund", 2, None)]
    assert (events[-1].reply.usage.input_tokens, events[-1].reply.usage.output_tokens) == (20, 10)


async def test_an_error_in_place_of_a_stream_is_reported():
    async with desk(refusal(200, "No model is loaded", "unloaded")) as (pool, _):
        assert "No model is loaded" in (await ending(pool)).error.message


async def test_a_stream_with_the_wrong_content_type_is_read():
    async with desk(Reply(said("Hello.").body, headers=JSON)) as (pool, _):
        assert (await ending(pool)).reply.text == "Hello."


# What is sent


@pytest.mark.parametrize(("api", "name"), [("chat", "stream_options"), ("responses", "tools"), ("anthropic", "tools")])
async def test_null_in_extra_body_removes_a_field(api, name):
    async with desk(in_format(api, HALF), api=api, extra_body={name: None, "mode": 3}) as (pool, server):
        assert [type(await ending(pool)) for _ in range(2)] == [RunCompleted] * 2
    assert [(name in request.body, request.body["mode"]) for request in server.requests] == [(False, 3)] * 2


def limits_in(server):
    return [{name: value for name, value in request.body.items() if "max_" in name} for request in server.requests]


async def test_a_compatible_server_gets_max_tokens():
    async with desk(said("Hi."), max_tokens=7) as (pool, server):
        await ending(pool)
    assert limits_in(server) == [{"max_tokens": 7}]


async def test_a_server_that_refuses_max_tokens_gets_max_completion_tokens_from_then_on():
    words = "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
    async with desk(refusal(400, words), said("Hi."), max_tokens=7) as (pool, server):
        assert [type(await ending(pool)) for _ in range(2)] == [RunCompleted] * 2
    assert limits_in(server) == [{"max_tokens": 7}, {"max_completion_tokens": 7}, {"max_completion_tokens": 7}]


TEXT = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}
SEALED = {"type": "reasoning.encrypted", "data": "sealed", "id": "a", "index": 0}
REDACTED = {"type": "redacted_thinking", "data": "sealed"}
SIGNED = {
    "reasoning_details": (
        [TEXT | {"text": "Let me "}, TEXT | {"text": "look."}, TEXT | {"signature": "sig"}, SEALED],
        [TEXT | {"text": "Let me look.", "signature": "sig"}, SEALED],
    ),
    "thinking_blocks": (
        [
            *({"type": "thinking", "thinking": text, "signature": ""} for text in ("Let me ", "look.")),
            {"type": "thinking", "thinking": "", "signature": "sig"},
            REDACTED,
        ],
        [{"type": "thinking", "thinking": "Let me look.", "signature": "sig"}, REDACTED],
    ),
}


@pytest.mark.parametrize("name", SIGNED)
async def test_signed_reasoning_goes_back_after_a_pause_a_restart_and_in_later_turns(name, tmp_path):
    (pieces, blocks), db = SIGNED[name], f"sqlite:///{tmp_path}/db"
    reasoning = [chunk(**{name: [piece]}) for piece in pieces]
    call = stream(*reasoning, chunk(tool_calls=[delta(0, "a", "refund", ONE)]), chunk("tool_calls"))
    with Provider(call, said("Done.")) as server, Provider(said("Other.")) as other:
        gated = manifest(model("chat", server.url), tools=[GATED])
        async with AgentPool(gated, db=db) as pool:
            run = await submit(pool, "Refund 8.")
            waiting = await outcome_of(pool, run)
            assert type(waiting) is RunWaiting
        async with AgentPool(gated, db=db) as pool:
            await pool.approve(waiting.interrupts[0].id)
            assert type(await ending(pool, session=run.session_id)) is RunCompleted
        async with AgentPool(manifest(model("chat", other.url)), db=db) as pool:
            await ending(pool, session=run.session_id)
    assert [request.messages[1][name] for request in server.requests[1:]] == [blocks] * 2
    assert name not in json.dumps(other.requests[0].body)


GATED = {"import_path": f"{__name__}.refund", "requires_confirmation": True}


def ids_in(request):
    ids = [call["id"] for message in request.messages for call in message.get("tool_calls", ())]
    assert ids == [message["tool_call_id"] for message in request.messages if message["role"] == "tool"]
    return ids


@pytest.mark.parametrize(
    ("call_id", "spare", "allowed"),
    [("x" * 46, "openai:spare", 40), ("functions.refund:0", "openai:spare", 40), ("call_1", "openai:mistral-large", 9)],
)
async def test_a_fallback_gets_ids_that_it_allows_and_the_first_model_its_own(call_id, spare, allowed):
    with Provider(called("refund", call_id, order=8), refusal(503), said("Done.")) as server:
        models = [model("chat", server.url), model("chat", server.url, identifier=spare)]
        async with AgentPool(manifest({"type": "fallback", "models": models}), db="memory") as pool:
            run = await submit(pool, "Refund 8.")
            assert type(await outcome_of(pool, run)) is RunCompleted
            await ending(pool, session=run.session_id)
    own, [fitted], later = map(ids_in, server.requests[1:])
    assert own == later == [call_id]
    assert fitted.isalnum() and len(fitted) <= allowed


async def test_anthropic_gets_no_id_twice():
    replies = [called("refund", "call_0", order=1), called("refund", "call_0", order=2), refusal(503)]
    with Provider(*replies) as first, Provider(in_format("anthropic", HALF)) as second:
        config = {"type": "fallback", "models": [model("chat", first.url), model("anthropic", second.url)]}
        async with AgentPool(manifest(config), db="memory") as pool:
            assert type(await ending(pool)) is RunCompleted
    blocks = [block for message in second.requests[0].messages for block in message["content"]]
    ids = [block["id"] for block in blocks if block["type"] == "tool_use"]
    assert len(set(ids)) == 2
    assert ids == [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]


@pytest.mark.parametrize("name", ["openrouter", "deepseek", "together"])
async def test_providers_with_a_class_of_their_own_are_read_in_the_same_way(name):
    reasoning = [chunk(reasoning_details=[piece]) for piece in SIGNED["reasoning_details"][0]]
    deltas = [chunk(tool_calls=[item]) for item in (*SPLITS["name last"], delta(1, "a", "refund", ONE))]
    replies = stream(*reasoning, *deltas, chunk("tool_calls")), said("Done."), stream(chunk("error", content="Half"))
    async with desk(*replies, identifier=f"{name}:openai/m", api_type=None) as (pool, server):
        assert [type(await ending(pool)) for _ in range(2)] == [RunCompleted, RunFailed]
    assert RAN == [("refund", 8, None)]
    if name != "deepseek":  # which has no such field
        sent = server.requests[1].messages[1]["reasoning_details"]
        # pydantic-ai's class for OpenRouter writes an absent field as null.
        given = [{key: value for key, value in block.items() if value is not None} for block in sent]
        assert given == SIGNED["reasoning_details"][1]
