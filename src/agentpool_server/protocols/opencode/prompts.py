"""The routes that start and stop runs.

A prompt's file parts. This touches the disk, so call it in a thread.
"""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import parse_qs, unquote, urlsplit

from pydantic import Field, model_validator
from starlette.exceptions import HTTPException
from starlette.responses import Response

from agentpool.errors import Conflict, InvalidRequest
from agentpool.events import Ending, Event, RunCancelled, RunFailed, RunWaiting
from agentpool.interrupts import Answer
from agentpool.messages import File, Message
from agentpool.records import Cursor, Run, Session
from agentpool.requests import RunOptions, RunRequest
from agentpool.service import SessionFolder, is_folder, lines_of, read_text
from agentpool_server.protocols.opencode import sessions
from agentpool_server.protocols.opencode.request import OpenCodeBody, OpenCodeRequest, OpenCodeRoutes, refusing_aloud
from agentpool_server.protocols.opencode.sessions import ModelChoice, mark_undone
from agentpool_server.protocols.opencode.views import Json, News
from agentpool_server.shared.consumers import RunFollower
from agentpool_server.shared.inputs import OutputSchema, is_data_url, read_url, type_of
from agentpool_server.shared.web import status_of, while_connected

MAX_MEDIA_SIZE = 20 * 2**20

_MEDIA = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")


def read_attachment(url: str, media_type: str, name: str | None, folder: SessionFolder) -> File:
    """Raises `InvalidRequest`, or `Forbidden` for a file that is not the session's to read."""
    try:
        if is_data_url(url):
            return _inline(url, media_type, name)
        if url.startswith("file://"):
            address = urlsplit(url)
            return _on_disk(folder.resolve(unquote(address.path)), parse_qs(address.query), folder)
    except (ValueError, OSError) as error:
        reason = getattr(error, "strerror", None) or "it is not well-formed text, an image or a PDF"
        raise InvalidRequest(f"{name or 'A file'} cannot be attached: {reason}.") from None
    raise InvalidRequest("A file part's URL must start with data: or file://.")


def _inline(url: str, media_type: str, name: str | None) -> File:
    if not url.partition(",")[2] and media_type.startswith("text/"):  # a client may attach an empty source file
        return _text("", name)
    file = read_url(url, media_type=media_type, name=name)
    return file if file.media_type in _MEDIA else _text((file.data or b"").decode(), name)


def _on_disk(path: Path, lines: dict[str, list[str]], folder: SessionFolder) -> File:
    name = folder.name_of(path)
    if is_folder(path):
        return _text("\n".join(entry.name + "/" * is_folder(entry) for entry in folder.entries(path)), f"{name}/")
    if (media_type := type_of(path.name)) in _MEDIA and path.is_file():
        if path.stat().st_size > MAX_MEDIA_SIZE:
            raise InvalidRequest(f"{name} cannot be attached: it is over {MAX_MEDIA_SIZE:,} bytes.")
        return File(media_type, path.read_bytes(), name=name)
    if (text := read_text(path)) is None:
        raise InvalidRequest(f"There is no file {name} to attach.")
    if "start" not in lines:
        return _text(text, name)
    start = max(int(lines["start"][0]), 1)
    end = int(lines["end"][0]) if "end" in lines else None
    return _text("\n".join(lines_of(text)[start - 1 : end]), f"{name}#{start}-{end or ''}")


def _text(text: str, name: str | None) -> File:
    return File("text/plain", (text or "(empty)").encode(), name=name)


routes = OpenCodeRoutes()

NOBODY_THERE = Answer(approved=False, note="No one is there to answer.")


class TextPart(OpenCodeBody):
    type: Literal["text"]
    text: str
    ignored: bool = False


class FilePart(OpenCodeBody):
    type: Literal["file"]
    url: str
    mime: str
    filename: str | None = None


Part = Annotated[TextPart | FilePart, Field(discriminator="type")]


class OutputFormat(OpenCodeBody):
    type: Literal["text", "json_schema"]
    json_schema: OutputSchema | None = Field(default=None, alias="schema")

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("A format has the field schema if, and only if, its type is json_schema")
        return self


class MessageBody(OpenCodeBody):
    message_id: str | None = Field(default=None, pattern=r"^msg[0-9A-Za-z_]{1,100}$")
    agent: str | None = None


class PromptBody(MessageBody):
    parts: list[Part]
    model: ModelChoice | None = None
    system: str | None = None
    format: OutputFormat | None = None
    no_reply: bool = False
    tools: dict[str, bool] | None = None


class CommandBody(MessageBody):
    command: str
    arguments: str = ""
    model: str | None = None
    parts: tuple[Part, ...] = ()


class ShellBody(MessageBody):
    command: str
    model: ModelChoice | None = None


@routes.on("POST", "/session/{session}/message")
async def prompt(visit: OpenCodeRequest) -> Json:
    session, body = await visit.session(), await visit.body(PromptBody)
    request = await _prompt_request(visit, session, body)
    if body.no_reply:
        return await _add_only(visit, session, request)
    return await _answer(visit, session, request, await visit.service.runs.submit(request))


@routes.on("POST", "/session/{session}/prompt_async")
async def prompt_async(visit: OpenCodeRequest) -> Response:
    session, body = await visit.session(), await visit.body(PromptBody)
    request = await _prompt_request(visit, session, body)
    await (_add_only(visit, session, request) if body.no_reply else visit.service.runs.submit(request))
    return Response(status_code=204)


@routes.on("POST", "/session/{session}/command")
@refusing_aloud
async def command(visit: OpenCodeRequest) -> Json:
    session, body = await visit.session(), await visit.body(CommandBody)
    if body.command not in (names := [known.name for known in visit.service.runs.commands_for(visit.caller)]):
        raise InvalidRequest(f"There is no command {body.command!r}. Available: {', '.join(names)}.")
    provider, _, name = (body.model or "").partition("/")
    model = ModelChoice.model_validate({"providerID": provider, "modelID": name}) if body.model else None
    content = [f"/{body.command} {body.arguments}", *await _content(visit, session, body.parts)]
    request = await _request(visit, session, body, content, model)
    return await _answer(visit, session, request, await visit.service.runs.submit(request))


@routes.on("POST", "/session/{session}/shell")
@refusing_aloud
async def shell(visit: OpenCodeRequest) -> Json:
    session, body = await visit.session(), await visit.body(ShellBody)
    request = replace(await _request(visit, session, body, [body.command], body.model), commands=False)
    return await _answer(visit, session, request, await visit.service.submit_shell_command(request))


@routes.on("POST", "/session/{session}/summarize")
@refusing_aloud
async def summarize(visit: OpenCodeRequest) -> bool:
    session, model = await visit.session(), await visit.body(ModelChoice)
    run = await visit.service.runs.submit(await _request(visit, session, MessageBody(), ["/compact"], model))
    match await _ending(visit, session, run):
        case RunFailed(error=failure):
            raise HTTPException(status_of(failure), failure.message)
        case RunCancelled():
            raise Conflict("Compacting was cancelled.")
        case _:
            return True


@routes.on("POST", "/session/{session}/abort")
async def abort(visit: OpenCodeRequest) -> bool:
    """Returns once the session is idle, since a client may go straight on to revert it."""
    session, runner = await visit.session(), visit.service.runs
    if session.parent_id:
        raise Conflict(f"A member or subagent stops only with its parent. Abort {session.parent_id}.")
    # The last first, or stopping one would start the next.
    runs = [
        await runner.cancel(visit.caller, run.id) for run in reversed(await runner.unfinished(visit.caller, session.id))
    ]
    for run in runs:
        await RunFollower(runner, run, through_waits=True, owns=False).follow()
    return True


async def _prompt_request(visit: OpenCodeRequest, session: Session, body: PromptBody) -> RunRequest:
    if body.tools:
        raise InvalidRequest("A prompt cannot switch tools on or off: the manifest says which an agent has.")
    request = await _request(visit, session, body, await _content(visit, session, body.parts), body.model)
    schema = body.format.json_schema if body.format else None
    return replace(request, options=replace(request.options, instructions=body.system, output_schema=schema))


async def _content(visit: OpenCodeRequest, session: Session, parts: Sequence[Part]) -> list[str | File]:
    content: list[str | File] = []
    for part in parts:
        if isinstance(part, FilePart):
            folder = await visit.folder(session)
            content.append(await asyncio.to_thread(read_attachment, part.url, part.mime, part.filename, folder))
        elif not part.ignored:
            content.append(part.text)
    return content


async def _request(
    visit: OpenCodeRequest, session: Session, body: MessageBody, content: list[str | File], choice: ModelChoice | None
) -> RunRequest:
    nodes, message = visit.nodes, Message.user(*content)
    if body.message_id or session.rewound_to:
        entries = await visit.history(session)
        mark_undone(visit, session, entries)
        if any(entry.info["id"] == body.message_id for entry in entries):
            raise Conflict(f"The session already has a message {body.message_id}.")
        message = replace(message, id=body.message_id or message.id)
    model = choice.variant(visit) if choice else (await sessions.recall(visit, session)).get("model")
    node = body.agent or (session.node if session.node and session.node in nodes else nodes.default.name)
    first = next((item for item in content[:1] if isinstance(item, str)), "")
    sent = {"id": message.id, "created_at": message.created_at.isoformat(), "text": first, "model": model}
    return RunRequest(
        node=nodes[node].name,
        messages=(message,),
        caller=visit.caller,
        session=session.id,
        commands=True,
        detached=True,
        options=RunOptions(model=model),
        origin="opencode",
        metadata={"opencode": sent},
    )


async def _add_only(visit: OpenCodeRequest, session: Session, request: RunRequest) -> Json:
    if not (request.prompt.strip() or request.messages[0].files):
        raise InvalidRequest("The message is empty.")
    await visit.service.sessions.append(visit.caller, session.id, request.messages)
    added = next(e for e in await visit.history(session) if e.info["id"] == request.messages[0].id).view()
    named = {"sessionID": session.id}
    parts: list[News] = [
        ("message.part.updated", {**named, "part": part, "time": added["info"]["time"]["created"]})
        for part in added["parts"]
    ]
    visit.feeds.announce(session, ("message.updated", {**named, "info": added["info"]}), *parts)
    return added


async def _answer(visit: OpenCodeRequest, session: Session, request: RunRequest, run: Run) -> Json:
    """The turn's last message. As from OpenCode's own server, a failure comes with status 200, in its `error`."""
    ending = await _ending(visit, session, run)
    answers = [entry for entry in await visit.history(session) if entry.info.get("parentID") == request.messages[0].id]
    await visit.feeds.let_read(session, run)
    if answers:
        return answers[-1].view()
    if isinstance(ending, RunFailed):
        raise HTTPException(status_of(ending.error), ending.error.message)
    raise Conflict("The prompt was cancelled before its turn came.")


async def _ending(visit: OpenCodeRequest, session: Session, run: Run) -> Ending | RunWaiting:
    follower = RunFollower(visit.service.runs, run, partial(_dismiss_unattended, visit, session), through_waits=True)
    return await while_connected(visit.request.receive, follower.follow())


async def _dismiss_unattended(visit: OpenCodeRequest, session: Session, event: Event, cursor: Cursor) -> None:
    if not isinstance(event, RunWaiting):
        return
    questions = [asked.id for asked in event.interrupts if asked.kind == "question"]
    if questions and (await sessions.recall(visit, session)).get("unattended"):
        with suppress(Conflict):  # someone answered after all
            await visit.service.runs.answer(visit.caller, dict.fromkeys(questions, NOBODY_THERE))
