"""The routes that start and stop runs."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator
from starlette.exceptions import HTTPException
from starlette.responses import Response

from agentpool.errors import Conflict, InvalidRequest
from agentpool.events import Ending, Event, RunCancelled, RunFailed, RunWaiting
from agentpool.interrupts import Answer
from agentpool.messages import File, Message
from agentpool.nodes.builtins.shell import submit_command
from agentpool.requests import RunOptions, RunRequest
from agentpool.store import Cursor, Run, Session
from agentpool_server.mixins import RunFollower
from agentpool_server.opencode_server import settings
from agentpool_server.opencode_server.attachments import read_attachment
from agentpool_server.opencode_server.sessions import mark_undone
from agentpool_server.opencode_server.settings import ModelChoice
from agentpool_server.opencode_server.views import Json, News
from agentpool_server.opencode_server.visit import OpenCodeBody, OpenCodeRequest, OpenCodeRoutes, refusing_aloud
from agentpool_server.schemas import OutputSchema
from agentpool_server.web import status_of, while_connected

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
    return await _answer(visit, session, request, await visit.pool.runner.submit(request))


@routes.on("POST", "/session/{session}/prompt_async")
async def prompt_async(visit: OpenCodeRequest) -> Response:
    session, body = await visit.session(), await visit.body(PromptBody)
    request = await _prompt_request(visit, session, body)
    await (_add_only(visit, session, request) if body.no_reply else visit.pool.runner.submit(request))
    return Response(status_code=204)


@routes.on("POST", "/session/{session}/command")
@refusing_aloud
async def command(visit: OpenCodeRequest) -> Json:
    session, body = await visit.session(), await visit.body(CommandBody)
    if body.command not in (names := [known.name for known in visit.pool.runner.commands_for(visit.caller)]):
        raise InvalidRequest(f"There is no command {body.command!r}. Available: {', '.join(names)}.")
    provider, _, name = (body.model or "").partition("/")
    model = ModelChoice.model_validate({"providerID": provider, "modelID": name}) if body.model else None
    content = [f"/{body.command} {body.arguments}", *await _content(visit, session, body.parts)]
    request = await _request(visit, session, body, content, model)
    return await _answer(visit, session, request, await visit.pool.runner.submit(request))


@routes.on("POST", "/session/{session}/shell")
@refusing_aloud
async def shell(visit: OpenCodeRequest) -> Json:
    session, body = await visit.session(), await visit.body(ShellBody)
    request = replace(await _request(visit, session, body, [body.command], body.model), commands=False)
    return await _answer(visit, session, request, await submit_command(visit.pool.get_context(), request))


@routes.on("POST", "/session/{session}/summarize")
@refusing_aloud
async def summarize(visit: OpenCodeRequest) -> bool:
    session, model = await visit.session(), await visit.body(ModelChoice)
    run = await visit.pool.runner.submit(await _request(visit, session, MessageBody(), ["/compact"], model))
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
    session, runner = await visit.session(), visit.pool.runner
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
    model = choice.variant(visit) if choice else (await settings.recall(visit, session)).get("model")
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
    await visit.pool.sessions.append(visit.caller, session.id, request.messages)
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
    follower = RunFollower(visit.pool.runner, run, partial(_dismiss_unattended, visit, session), through_waits=True)
    return await while_connected(visit.request.receive, follower.follow())


async def _dismiss_unattended(visit: OpenCodeRequest, session: Session, event: Event, cursor: Cursor) -> None:
    if not isinstance(event, RunWaiting):
        return
    questions = [asked.id for asked in event.interrupts if asked.kind == "question"]
    if questions and (await settings.recall(visit, session)).get("unattended"):
        with suppress(Conflict):  # someone answered after all
            await visit.pool.runner.answer(visit.caller, dict.fromkeys(questions, NOBODY_THERE))
