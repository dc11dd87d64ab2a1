"""The routes that start and stop runs, and that answer their permission requests and questions."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import parse_qs, unquote, urlsplit

from pydantic import AliasChoices, Field, model_validator
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from agentpool.decoding import DecodedText, decode_text, lines_of
from agentpool.errors import Conflict, Forbidden, InvalidRequest, NotFound
from agentpool.events import Ending, Event, RunCancelled, RunFailed, RunWaiting
from agentpool.interrupts import Answer
from agentpool.messages import File, Message
from agentpool.records import Cursor, Run, Session
from agentpool.requests import RunOptions, RunRequest
from agentpool.service import SessionFolder
from agentpool_server.protocols.opencode import views
from agentpool_server.protocols.opencode.request import OpenCodeModel, OpenCodeRequest, OpenCodeRoutes, publishes_errors
from agentpool_server.protocols.opencode.sessions import ModelChoice, active_runs, load_settings, mark_undone
from agentpool_server.protocols.opencode.views import Json, OpenCodeEvent
from agentpool_server.shared.consumers import RunFollower
from agentpool_server.shared.inputs import OutputSchema, file_from_url, guess_media_type, is_data_url
from agentpool_server.shared.sessions import cancel_all, interrupts_to_answer, node_for, steer_first, wait_until_stopped
from agentpool_server.shared.text_approvals import reply_with
from agentpool_server.shared.web import status_of, while_connected

routes = OpenCodeRoutes()

MAX_MEDIA_SIZE = 20 * 2**20
MAX_TEXT_SIZE = 2 * 2**20
_MEDIA_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")
_UNATTENDED_ANSWER = Answer(approved=False, note="No one is there to answer.")


class TextPart(OpenCodeModel):
    type: Literal["text"]
    text: str
    ignored: bool = False


class FilePart(OpenCodeModel):
    type: Literal["file"]
    url: str
    mime: str
    filename: str | None = None


Part = Annotated[TextPart | FilePart, Field(discriminator="type")]


class PromptFormat(OpenCodeModel):
    type: Literal["text", "json_schema"]
    json_schema: OutputSchema | None = Field(default=None, alias="schema")

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("A format has the field schema if, and only if, its type is json_schema")
        return self


class MessageBody(OpenCodeModel):
    message_id: str | None = Field(default=None, pattern=r"^msg[0-9A-Za-z_]{1,100}$")
    agent: str | None = None


class PromptBody(MessageBody):
    parts: list[Part]
    model: ModelChoice | None = None
    system: str | None = None
    format: PromptFormat | None = None
    no_reply: bool = False
    tools: dict[str, bool] | None = None
    delivery: Literal["queue", "steer"] = "queue"


class CommandBody(MessageBody):
    command: str
    arguments: str = ""
    model: str | None = None
    parts: tuple[Part, ...] = ()


class ShellBody(MessageBody):
    command: str
    model: ModelChoice | None = None


class PermissionReply(OpenCodeModel):
    reply: Literal["once", "always", "reject"] = Field(validation_alias=AliasChoices("reply", "response"))
    message: str | None = None


class QuestionReply(OpenCodeModel):
    answers: list[list[str]]


@routes.on("POST", "/session/{session}/message")
async def prompt(request: OpenCodeRequest) -> Json:
    session, body = await request.session(), await request.body(PromptBody)
    run_request = await _prompt_request(request, session, body)
    if body.no_reply:
        return await _store_without_reply(request, session, run_request)
    run = await _deliver(request, session, run_request, steers=body.delivery == "steer")
    return await _await_reply(request, session, run_request, run)


@routes.on("POST", "/session/{session}/prompt_async")
async def prompt_async(request: OpenCodeRequest) -> Response:
    session, body = await request.session(), await request.body(PromptBody)
    run_request = await _prompt_request(request, session, body)
    if body.no_reply:
        await _store_without_reply(request, session, run_request)
    else:
        await _deliver(request, session, run_request, steers=body.delivery == "steer")
    return Response(status_code=204)


@routes.on("POST", "/session/{session}/command")
@publishes_errors
async def command(request: OpenCodeRequest) -> Json:
    session, body = await request.session(), await request.body(CommandBody)
    names = [known.name for known in request.runs.commands_for(request.caller)]
    steers = body.command == "steer" and "steer" not in names
    if body.command not in names and not steers:
        raise InvalidRequest(f"There is no command {body.command!r}. Available: {', '.join(names)}.")
    provider, _, name = (body.model or "").partition("/")
    model = ModelChoice.model_validate({"providerID": provider, "modelID": name}) if body.model else None
    text = body.arguments if steers else f"/{body.command} {body.arguments}"
    content = [text, *await _read_parts(request, session, body.parts)]
    run_request = await _run_request(request, session, body, content, model)
    run = await _deliver(request, session, run_request, steers=steers)
    return await _await_reply(request, session, run_request, run)


@routes.on("POST", "/session/{session}/shell")
@publishes_errors
async def shell(request: OpenCodeRequest) -> Json:
    session, body = await request.session(), await request.body(ShellBody)
    run_request = replace(await _run_request(request, session, body, [body.command], body.model), commands=False)
    return await _await_reply(request, session, run_request, await request.service.submit_shell_command(run_request))


@routes.on("POST", "/session/{session}/summarize")
@publishes_errors
async def summarize(request: OpenCodeRequest) -> bool:
    session, model = await request.session(), await request.body(ModelChoice)
    run = await request.runs.submit(await _run_request(request, session, MessageBody(), ["/compact"], model))
    match await _await_ending(request, session, run):
        case RunFailed(error=failure):
            raise HTTPException(status_of(failure), failure.message)
        case RunCancelled():
            raise Conflict("Compacting was cancelled.")
        case _:
            return True


@routes.on("POST", "/session/{session}/abort")
async def abort(request: OpenCodeRequest) -> bool:
    """Return only when the session is idle, since a client may revert it straight afterwards."""
    session, runner = await request.session(), request.runs
    if session.parent_id:
        raise Conflict(f"A member or subagent stops only with its parent. Abort {session.parent_id}.")
    for run in await cancel_all(runner, request.caller, await active_runs(request, session)):
        await wait_until_stopped(runner, request.caller, run, through_waits=True)
    return True


@routes.on("GET", "/permission")
async def permissions(request: OpenCodeRequest) -> list[Json]:
    return await _open_interrupts(request, "permission")


@routes.on("GET", "/question")
async def questions(request: OpenCodeRequest) -> list[Json]:
    return await _open_interrupts(request, "question")


@routes.on("POST", "/permission/{request}/reply")
@routes.on("POST", "/session/{session}/permissions/{request}")
async def reply_to_permission(request: OpenCodeRequest) -> Any:
    body = await request.body(PermissionReply)
    answer = Answer(approved=body.reply != "reject", for_session=body.reply == "always", note=body.message)
    return await _answer_interrupt(request, "permission", answer)


@routes.on("POST", "/question/{request}/reply")
async def reply_to_question(request: OpenCodeRequest) -> Any:
    body = await request.body(QuestionReply)
    if len(body.answers) != 1:
        raise InvalidRequest("The request holds one question, so give one list of answers.")
    return await _answer_interrupt(request, "question", reply_with(body.answers[0]))


@routes.on("POST", "/question/{request}/reject")
async def reject_question(request: OpenCodeRequest) -> Any:
    return await _answer_interrupt(request, "question", Answer(approved=False))


async def _prompt_request(request: OpenCodeRequest, session: Session, body: PromptBody) -> RunRequest:
    if body.tools:
        raise InvalidRequest("A prompt cannot switch tools on or off: the manifest says which an agent has.")
    content = await _read_parts(request, session, body.parts)
    run_request = await _run_request(request, session, body, content, body.model)
    schema = body.format.json_schema if body.format else None
    return replace(run_request, options=replace(run_request.options, instructions=body.system, output_schema=schema))


async def _read_parts(request: OpenCodeRequest, session: Session, parts: Sequence[Part]) -> list[str | File]:
    content: list[str | File] = []
    for part in parts:
        if isinstance(part, FilePart):
            folder = await request.folder(session)
            content.append(await asyncio.to_thread(_read_attachment, part.url, part.mime, part.filename, folder))
        elif not part.ignored:
            content.append(part.text)
    return content


async def _run_request(
    request: OpenCodeRequest, session: Session, body: MessageBody, content: list[str | File], choice: ModelChoice | None
) -> RunRequest:
    nodes, message = request.nodes, Message.user(*content)
    if body.message_id or session.rewound_to:
        entries = await request.history(session)
        mark_undone(request, session, entries)
        if any(entry.info["id"] == body.message_id for entry in entries):
            raise Conflict(f"The session already has a message {body.message_id}.")
        message = replace(message, id=body.message_id or message.id)
    model = choice.variant(request) if choice else (await load_settings(request, session)).get("model")
    # The text is left out, because middleware that refuses or rewrites a prompt would not reach this copy.
    sent = {"id": message.id, "created_at": message.created_at.isoformat(), "model": model}
    return RunRequest(
        node=nodes[body.agent].name if body.agent else node_for(session, nodes),
        messages=(message,),
        caller=request.caller,
        session=session.id,
        commands=True,
        detached=True,
        options=RunOptions(model=model),
        origin="opencode",
        metadata={"opencode": sent},
    )


async def _deliver(request: OpenCodeRequest, session: Session, run_request: RunRequest, *, steers: bool) -> Run:
    """Submit a prompt or, with `steers`, give it to the run that is under way if there is one."""
    active = sorted(await active_runs(request, session), key=lambda run: run.status != "running") if steers else []
    steered = await steer_first(request.runs, request.caller, active, run_request.messages[0])
    return steered or await request.runs.submit(run_request)


async def _store_without_reply(request: OpenCodeRequest, session: Session, run_request: RunRequest) -> Json:
    """Store a prompt without running the agent, for `noReply`."""
    if not (run_request.prompt.strip() or run_request.messages[0].files):
        raise InvalidRequest("The message is empty.")
    await request.service.sessions.append(request.caller, session.id, run_request.messages)
    added = next(e for e in await request.history(session) if e.info["id"] == run_request.messages[0].id).view()
    ids = {"sessionID": session.id}
    parts: list[OpenCodeEvent] = [
        ("message.part.updated", {**ids, "part": part, "time": added["info"]["time"]["created"]})
        for part in added["parts"]
    ]
    request.feeds.publish(session, ("message.updated", {**ids, "info": added["info"]}), *parts)
    return added


async def _await_reply(request: OpenCodeRequest, session: Session, run_request: RunRequest, run: Run) -> Json:
    """Wait for the turn's last message. As in OpenCode's server, a failure has status 200 and an `error` field."""
    ending = await _await_ending(request, session, run)
    stored = await request.service.sessions.messages(request.caller, session.id, run_id=run.id)  # steering included
    prompt_ids = {
        views.message_id(message.id) for message in (*run_request.messages, *stored) if message.role == "user"
    }
    answers = [entry for entry in await request.history(session) if entry.info.get("parentID") in prompt_ids]
    await request.feeds.wait_for_readers(session, None if isinstance(ending, RunWaiting) else run.id)
    if answers:
        return answers[-1].view()
    if isinstance(ending, RunFailed):
        raise HTTPException(status_of(ending.error), ending.error.message)
    raise Conflict("The prompt was cancelled before its turn came.")


async def _await_ending(request: OpenCodeRequest, session: Session, run: Run) -> Ending | RunWaiting:
    follower = RunFollower(
        request.runs, run, partial(_dismiss_unattended, request, session), through_waits=request.caller
    )
    return await while_connected(request.http.receive, follower.follow())


async def _dismiss_unattended(request: OpenCodeRequest, session: Session, event: Event, cursor: Cursor) -> None:
    if not isinstance(event, RunWaiting):
        return
    questions = [interrupt.id for interrupt in event.interrupts if interrupt.takes_reply]
    if questions and (await load_settings(request, session)).get("unattended"):
        with suppress(Conflict):  # another client answered first
            await request.runs.answer(request.caller, dict.fromkeys(questions, _UNATTENDED_ANSWER))


async def _open_interrupts(request: OpenCodeRequest, dialog: str) -> list[Json]:
    sessions, found = request.service.sessions, list[Json]()
    for interrupt in await interrupts_to_answer(request.runs, request.caller):
        if views.dialog_kind(interrupt) == dialog:
            stored = await sessions.messages(request.caller, interrupt.asking_session_id, run_id=interrupt.run_id)
            message_id = next((m.id for m in stored for call in m.calls if call.id == interrupt.call_id), None)
            directory = await request.directory(await sessions.get(request.caller, interrupt.session_id))
            found.append(views.request_view(interrupt, message_id, directory))
    return found


async def _answer_interrupt(request: OpenCodeRequest, dialog: str, answer: Answer) -> Any:
    """Answer an interrupt. OpenCode expects 404 for a request that is no longer open."""
    request_id, runner = request.http.path_params["request"], request.runs
    message = f"There is no {dialog} request {request_id!r}."
    try:
        interrupt = await runner.interrupt(request.caller, views.with_prefix(request_id, "int"))
        if (views.dialog_kind(interrupt), views.request_id(interrupt)) == (dialog, request_id):
            await runner.answer(request.caller, {interrupt.id: answer})
            return True
    except NotFound:
        pass
    except Conflict as error:
        message = str(error)
    return JSONResponse({"_tag": f"{dialog.title()}NotFoundError", "requestID": request_id, "message": message}, 404)


def _read_attachment(url: str, media_type: str, name: str | None, folder: SessionFolder) -> File:
    """Read a prompt's file part. This blocks on the disk, so call it in a thread.

    Raises:
        InvalidRequest: The file is missing or cannot be attached.
        Forbidden: The session may not read the file.
    """
    try:
        if is_data_url(url):
            return _read_data_url(url, media_type, name)
        if url.startswith("file://"):
            address = urlsplit(url)
            return _read_path(folder.resolve(unquote(address.path)), parse_qs(address.query), folder)
    except (ValueError, OSError) as error:
        reason = getattr(error, "strerror", None) or "it is not well-formed text, an image or a PDF"
        raise InvalidRequest(f"{name or 'A file'} cannot be attached: {reason}.") from None
    raise InvalidRequest("A file part's URL must start with data: or file://.")


def _read_data_url(url: str, media_type: str, name: str | None) -> File:
    if not url.partition(",")[2] and media_type.startswith("text/"):  # a client may attach an empty source file
        return _text_file("", name)
    file = file_from_url(url, media_type=media_type, name=name)
    if file.media_type in _MEDIA_TYPES:
        return file
    text, encoding = _decode(file.data or b"")
    return _text_file(text, name, encoding)


def _read_path(path: Path, lines: dict[str, list[str]], folder: SessionFolder) -> File:
    name = folder.name_of(path)
    if folder.is_folder(path):
        listing = (entry.name + "/" * folder.is_folder(entry) for entry in folder.entries(path))
        return _text_file("\n".join(listing), f"{name}/")
    if not path.is_file():
        raise InvalidRequest(f"There is no file {name} to attach.")
    media_type = guess_media_type(path.name)
    if path.stat().st_size > (limit := MAX_MEDIA_SIZE if media_type in _MEDIA_TYPES else MAX_TEXT_SIZE):
        raise InvalidRequest(f"{name} cannot be attached: it is over {limit:,} bytes.")
    if media_type in _MEDIA_TYPES:
        return File(media_type, path.read_bytes(), name=name)
    text, encoding = _decode(path.read_bytes())
    if folder.has_secret(text):  # `resolve` searches only UTF-8 text
        raise Forbidden(f"{name} is private: it holds one of the server's secrets.")
    if "start" not in lines:
        return _text_file(text, name, encoding)
    start = max(int(lines["start"][0]), 1)
    end = int(lines["end"][0]) if "end" in lines else None
    return _text_file("\n".join(lines_of(text)[start - 1 : end]), f"{name}#{start}-{end or ''}", encoding)


def _decode(data: bytes) -> DecodedText:
    if (decoded := decode_text(data)) is None:
        raise ValueError("The data is not text")
    return decoded


def _text_file(text: str, name: str | None, guessed_encoding: str | None = None) -> File:
    if guessed_encoding:
        text += f"\n[This file was read as {guessed_encoding}, which is a guess.]"
    return File("text/plain", (text or "(empty)").encode(), name=name)
