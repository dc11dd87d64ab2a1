"""A turn of a chat API whose client resends its history and is asked for approvals in text."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from starlette.requests import Request
from starlette.responses import Response

from agentpool.errors import Failure, Unavailable
from agentpool.events import Event, RunFailed
from agentpool.records import Cursor
from agentpool.requests import RunRequest
from agentpool.service import PoolService, Runner, RunSegment
from agentpool_server.shared.chat_approvals import TextReplyReader, late_notice, without_approvals
from agentpool_server.shared.consumers import RunFollower
from agentpool_server.shared.streams import STREAM_HEADERS, EventConverter, EventStream
from agentpool_server.shared.text_approvals import UNCLEAR_REPLY

SESSION_HEADER = "x-session-id"


def session_in(request: Request, header: str = SESSION_HEADER) -> str | None:
    """Clients encode a non-ASCII header as UTF-8 or as Latin-1. Starlette always decodes it as Latin-1."""
    name = request.headers.get(header, "")
    try:
        return name.encode("latin-1").decode() or None
    except UnicodeDecodeError:
        return name


def session_headers(request: RunRequest, segment: RunSegment) -> dict[str, str]:
    """A client may reuse the last session id that it got, which must not be that of a request for a title."""
    return {} if request.auxiliary else {SESSION_HEADER: segment.run.session_id}


async def start_turn(service: PoolService, request: RunRequest) -> tuple[RunSegment, str]:
    """Answer a waiting run, or submit a new one. Returns the segment, and a notice to put before its text."""
    reader = TextReplyReader(service, request.caller, request.session)
    if not request.auxiliary and (reply := await reader.read(request.messages)):
        segment = await reply.submit(service.runs, request.caller)
        return segment, late_notice(segment.late) if reply.answer else UNCLEAR_REPLY
    messages = tuple(without_approvals(request.messages))
    return RunSegment.first(await service.runs.submit(replace(request, messages=messages))), ""


def stream_segment(
    runner: Runner,
    segment: RunSegment,
    converter: EventConverter,
    headers: Mapping[str, str],
    events: Sequence[Event] | None = None,
) -> Response:
    """Stream a segment's events or, if it has already stopped, the given `events` or else its outcome."""
    if after := segment.after:
        return EventStream(runner, segment.run, converter, after=after, owns=segment.is_first, headers=headers)
    frames = [
        converter.start(),
        *(converter.convert(event, segment.run.cursor) for event in events or segment.outcome()),
    ]
    body = b"".join(frames) + converter.flush()
    return Response(body, headers={**STREAM_HEADERS, **headers}, media_type=EventStream.media_type)


async def follow_segment(runner: Runner, segment: RunSegment, on_event: Callable[[Event, Cursor], None]) -> None:
    """Pass on the same events as `stream_segment`. If the server stops first, the last one is a failure."""
    run = segment.run
    if (after := segment.after) is None:
        for event in segment.outcome():
            on_event(event, run.cursor)
        return
    try:
        await RunFollower(runner, run, on_event, after=after, owns=segment.is_first).follow()
    except Unavailable as error:
        on_event(RunFailed(run.session_id, run.id, Failure("interrupted", str(error))), run.cursor)
