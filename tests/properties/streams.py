"""Shared by the property tests: Hypothesis settings, and helpers that turn a log into a response body."""

import asyncio
import json

from hypothesis import HealthCheck, given, settings

from agentpool import events as ev
from agentpool_server.shared.streams import EventStream
from tests.properties.logs import logs

EXAMPLES = 30
"""For each property. `--soak` raises it."""


def for_any_log(test):
    quick = settings(
        max_examples=EXAMPLES, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    return quick(given(log=logs())(test))


async def stream(log, run, converter, **options):
    return await body_of(EventStream(log, run, converter, **options))


async def body_of(response):
    sent = []

    async def send(message):
        sent.append(message)

    await response({}, asyncio.Event().wait, send)
    assert [message.get("more_body", False) for message in sent[1:]] == [True] * (len(sent) - 2) + [False]
    return b"".join(message["body"] for message in sent[1:]).decode()


def frames_in(body):
    """The fields of each frame, for a reader that splits lines wherever Unicode does."""
    *blocks, rest = body.split("\n\n")
    assert rest == ""
    frames = [dict(line.split(": ", 1) for line in block.splitlines()) for block in blocks]
    return [frame if frame["data"] == "[DONE]" else {**frame, "data": json.loads(frame["data"])} for frame in frames]


def ending_of(events):
    match events[-1]:
        case ev.RunCompleted(reply=reply):
            return reply.stop_reason
        case ev.RunWaiting() | ev.RunFailed() | ev.RunCancelled() as last:
            return last.type.removeprefix("run_")
    return "cut"
