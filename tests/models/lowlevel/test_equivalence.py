"""Clients, the store and the provider get the same with the optimizations as with plain pydantic-ai."""

import json
import random
import re
from dataclasses import asdict

import pytest
from pydantic_ai.capabilities import AbstractCapability

from agentpool import Agent, AgentPool
from agentpool.build import agents as agent_builder
from agentpool.events import ReasoningDelta, TextDelta
from agentpool.models import providers
from tests.models.lowlevel.formats import FORMATS, model
from tests.models.lowlevel.provider import END, HANG_UP, STREAM, framed, provider
from tests.support.runs import LOCAL, events_of, submit

WORDS = [
    "tide",
    " and",
    " moon",
    " ",
    "\n",
    "\n\n",
    " é",
    "潮",
    "🌊",
    '"',
    "\\",
    "data: ",
    "\r\n",
    "\u2028",
    " a",
    " a",
]
ODDITIES = [
    "<think>",
    "</think>",
    "<thinking>",
    "</thinking>",
    "<",
    "</th",
    " 1 > 0",
    "<\u200b|im_end|>",
    "[\u200bINST]",
]
# The second has its leading white space dropped and its special tokens restored.
CHAT_MODELS = ["openai:m", "ollama:qwen3"]


async def find_order(note: str) -> str:  # in threads, parallel calls would finish in any order
    """Find an order."""
    return f"found {note!r}"


def cut(rng, whole, longest):
    pieces = []
    while whole:
        size = rng.randint(1, longest)
        pieces.append(whole[:size])
        whole = whole[size:]
    return pieces


def prose(rng):
    return "".join(rng.choice(ODDITIES if rng.random() < 0.06 else WORDS) for _ in range(rng.randint(1, 25))) + "."


def random_answer(rng, calls, structured):
    answer = []
    for _ in range(rng.randint(0, 2)):
        answer.append((rng.choice(["reasoning", "text"]), prose(rng)))
    if rng.random() < 0.5:
        answer.append(("text", f"{rng.choice(['', ' ', chr(10)])}<think>{prose(rng)}</think>\n\n {prose(rng)}"))
    answer += [("call", json.dumps({"note": prose(rng)}, ensure_ascii=rng.random() < 0.5)) for _ in range(calls)]
    if not (calls or structured) or rng.random() < 0.2:
        answer.append(("text", prose(rng)))
    answer = [(kind, cut(rng, whole, rng.choice([2, 6]))) for kind, whole in answer]
    if rng.random() < 0.2 and not calls:
        answer[0][1].extend(["a", "b", "\ud83c", "\udf0a", "c"])  # a character split between two deltas
    return answer


def on_the_wire(rng, events, dies=False):
    if dies:
        events = events[: rng.randrange(len(events) - 2)]
    events = [rng.choice([b": ping\n\n", b"\n"]) + event if rng.random() < 0.03 else event for event in events]
    newline = rng.choice([b"\n", b"\n", b"\r\n", b"\r"])
    whole = b"".join(events).replace(b"\n", newline)
    longest = rng.choice([60, 300, 300, 2000])
    steps = [step for piece in cut(rng, whole, longest) for step in (framed(piece), rng.choice([0, 3, 10]))]
    return [STREAM, *steps, HANG_UP if dies else END]


def random_case(seed, encode):
    """The agent to ask, and the provider's replies to it."""
    rng = random.Random(seed)
    structured, dies = rng.random() < 0.2, rng.random() < 0.2
    replies = [on_the_wire(rng, encode(random_answer(rng, rng.randint(1, 2), False)))] if rng.random() < 0.5 else []
    if structured and rng.random() < 0.5:  # an answer that is refused, and so retracted
        replies.append(
            on_the_wire(rng, encode([("reasoning", cut(rng, prose(rng), 4)), ("call", "{}")], "final_result"))
        )
    last = encode(random_answer(rng, int(structured), structured), "final_result")
    return f"{'judge' if structured else 'desk'}{seed % 2}", [*replies, on_the_wire(rng, last, dies)]


def comparable(value):
    """Without times, and with each of our ids replaced by its rank."""
    ranks = {}
    text = re.sub(r"\d{4}-\d\d-\d\dT[\d:.]+|datetime\.datetime\(.*?\)|'created_at': [\d.]+", "", repr(value))
    return re.sub(r"\b(?:msg|run|ses|call)_\w{10,}", lambda found: str(ranks.setdefault(found[0], len(ranks))), text)


def joined(events):
    merged = []
    for event in events:
        fields = {"event": type(event).__name__, **asdict(event)}
        if isinstance(event, TextDelta | ReasoningDelta) and merged[-1] | {"text": ""} == fields | {"text": ""}:
            merged[-1]["text"] += event.text
        else:
            merged.append(fields)
    return merged


def with_a_capability(name, **keys):
    """Any capability sends an agent's steps and events through all of pydantic-ai."""
    return Agent(name, **keys | {"capabilities": [AbstractCapability()]})


async def play(server, name, seeds):
    url = f"http://127.0.0.1:{server.port}"
    agents = {}
    for number, identifier in enumerate(CHAT_MODELS):
        config = model(name, url, resilience={"retry": {"attempts": 1}, "circuit_breaker": {"failures": 1000}})
        if name == "chat":
            config |= {"identifier": identifier, "api_type": None}
        agents[f"desk{number}"] = {"model": config, "tools": [f"{__name__}.find_order"]}
        agents[f"judge{number}"] = agents[f"desk{number}"] | {"output_type": "Note"}
    responses = {"Note": {"response_schema": {"type": "inline", "fields": {"note": {"type": "str"}}}}}
    outcomes = []
    async with AgentPool({"agents": agents, "responses": responses}, db="memory") as pool:
        for seed in seeds:
            node, server.replies = random_case(seed, FORMATS[name])
            server.replies += [[HANG_UP]] * 3
            server.bodies = []
            run = await submit(pool, "Go.", node)
            events = await events_of(pool, run)
            stored = await pool.service.sessions.messages(LOCAL, run.session_id)
            outcomes.append(
                {
                    "ending": type(events[-1]).__name__,
                    "events": comparable(joined(events)),
                    "stored": comparable([asdict(message) for message in stored]),
                    "asked": comparable(json.dumps(server.bodies, sort_keys=True)),
                }
            )
    return outcomes


@pytest.mark.sample()
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    "seeds",
    [pytest.param(range(10), marks=pytest.mark.slow), pytest.param(range(10, 220), marks=pytest.mark.soak)],
    ids=["few", "many"],
)
async def test_random_streams_give_the_same_with_the_optimizations_as_without(name, seeds, bypassed, monkeypatch):
    async with provider() as server:
        optimized = await play(server, name, seeds)
        assert {kind for kind, _ in bypassed} == {"text", "reasoning", "arguments"}
        bypassed.clear()
        monkeypatch.setattr(providers, "build_provider", lambda kind, arguments: kind(**arguments))
        monkeypatch.setattr(providers, "tune_sdk_client", lambda model: None)
        monkeypatch.setattr(providers, "adapt_tool_schemas", lambda model: None)
        monkeypatch.setattr(agent_builder, "Agent", with_a_capability)
        stock = await play(server, name, seeds)
    assert not bypassed
    for seed, ours, theirs in zip(seeds, optimized, stock, strict=True):
        for aspect in theirs:
            assert ours[aspect] == theirs[aspect], f"seed {seed}: {aspect}"
    assert sum(outcome["ending"] == "RunCompleted" for outcome in stock) > len(seeds) / 2
