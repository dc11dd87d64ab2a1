"""The routes that list and answer permission requests and questions."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import AliasChoices, Field
from starlette.responses import JSONResponse

from agentpool.errors import Conflict, InvalidRequest, NotFound
from agentpool.interrupts import Answer
from agentpool_server.protocols.opencode import views
from agentpool_server.protocols.opencode import views as dialogs
from agentpool_server.protocols.opencode.request import OpenCodeBody, OpenCodeRequest, OpenCodeRoutes
from agentpool_server.protocols.opencode.views import Json

routes = OpenCodeRoutes()


class PermissionReply(OpenCodeBody):
    reply: Literal["once", "always", "reject"] = Field(validation_alias=AliasChoices("reply", "response"))
    message: str | None = None


class QuestionReply(OpenCodeBody):
    answers: list[list[str]]


@routes.on("GET", "/permission")
async def permissions(visit: OpenCodeRequest) -> list[Json]:
    return await _open(visit, "permission")


@routes.on("GET", "/question")
async def questions(visit: OpenCodeRequest) -> list[Json]:
    return await _open(visit, "question")


@routes.on("POST", "/permission/{request}/reply")
@routes.on("POST", "/session/{session}/permissions/{request}")
async def reply_to_permission(visit: OpenCodeRequest) -> Any:
    body = await visit.body(PermissionReply)
    answer = Answer(approved=body.reply != "reject", for_session=body.reply == "always", note=body.message)
    return await _answer(visit, "permission", answer)


@routes.on("POST", "/question/{request}/reply")
async def reply_to_question(visit: OpenCodeRequest) -> Any:
    body = await visit.body(QuestionReply)
    if len(body.answers) != 1:
        raise InvalidRequest("The request holds one question, so give one list of answers.")
    [chosen] = body.answers
    return await _answer(
        visit, "question", Answer(approved=bool(chosen), value=chosen[0] if len(chosen) == 1 else chosen)
    )


@routes.on("POST", "/question/{request}/reject")
async def reject_question(visit: OpenCodeRequest) -> Any:
    return await _answer(visit, "question", Answer(approved=False))


async def _open(visit: OpenCodeRequest, dialog: str) -> list[Json]:
    sessions, found = visit.service.sessions, list[Json]()
    for run in await visit.service.runs.unfinished(visit.caller):
        for asked in (asked for asked in run.interrupts if dialogs.dialog_of(asked) == dialog):
            said = await sessions.messages(visit.caller, asked.asking_session_id, run_id=run.id)
            holder = next((message.id for message in said for call in message.calls if call.id == asked.call_id), None)
            directory = await visit.directory(await sessions.get(visit.caller, run.session_id))
            found.append(dialogs.request_view(asked, holder, directory))
    return found


async def _answer(visit: OpenCodeRequest, dialog: str, answer: Answer) -> Any:
    """To OpenCode, a request that is no longer open does not exist."""
    request_id, runner = visit.request.path_params["request"], visit.service.runs
    message = f"There is no {dialog} request {request_id!r}."
    try:
        asked = await runner.interrupt(visit.caller, views.renamed(request_id, "int"))
        if (dialogs.dialog_of(asked), dialogs.request_id(asked)) == (dialog, request_id):
            await runner.answer(visit.caller, {asked.id: answer})
            return True
    except NotFound:
        pass
    except Conflict as error:
        message = str(error)
    return JSONResponse({"_tag": f"{dialog.title()}NotFoundError", "requestID": request_id, "message": message}, 404)
