"""`/v1/responses`.

Turns a request into a stretch: of a new run in the right session, or of a waiting run that it answers.

`mcp_approval_response` items, as answers to a run's interrupts.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from pydantic import BaseModel, NonNegativeInt
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from agentpool.errors import Conflict, Failure, InvalidRequest, NotFound, Unavailable
from agentpool.interrupts import Answer, Interrupt
from agentpool.messages import Message, Text
from agentpool.records import Cursor, Run
from agentpool.requests import Caller, RunRequest
from agentpool.service import PoolService, Runner
from agentpool_server.protocols.openai.chat.approvals import ChatApprovals, TextReply, question, without_approvals
from agentpool_server.protocols.openai.chat.endpoint import SESSION_HEADER
from agentpool_server.protocols.openai.errors import OpenAiError, naming_fields
from agentpool_server.protocols.openai.models import node_for
from agentpool_server.protocols.openai.responses.conversations import guidance_of, keep_guidance
from agentpool_server.protocols.openai.responses.converter import ResponseConverter, resource
from agentpool_server.protocols.openai.responses.references import resolved
from agentpool_server.protocols.openai.responses.request import (
    ApprovalResponse,
    FunctionOutput,
    ResponseRequest,
    approvals_in,
    messages_in,
)
from agentpool_server.protocols.openai.responses.stored import (
    NOTE,
    ApprovalForm,
    InstructionItem,
    Item,
    ResponseState,
    StoredResponse,
    as_response,
    guidance_in,
    items_of,
    page_of,
)
from agentpool_server.shared.answers import settle, too_late
from agentpool_server.shared.consumers import RunFollower
from agentpool_server.shared.inputs import as_auxiliary, is_auxiliary
from agentpool_server.shared.streams import HEADERS, EventStream
from agentpool_server.shared.text_approvals import UNCLEAR_REPLY, read_reply
from agentpool_server.shared.web import InvalidBody, caller_of, read_body, read_query, while_connected

ALONE = "Send an mcp_approval_response without new messages, and those once the run has gone on."


@dataclass(frozen=True, slots=True)
class Standing:
    """Where a run stands after the answers. The fields are those of `Stretch`."""

    run: Run
    after: int | None
    since: datetime
    notice: str

    @property
    def unanswered(self) -> list[str]:
        return [i.id for i in self.run.interrupts if i.is_open and i.created_at == self.since]


async def take(runner: Runner, caller: Caller, sent: Sequence[ApprovalResponse], session_id: str | None) -> Standing:
    """Answer those that are still open. If none is, what the run made of the earlier answers is the outcome."""
    given = {response.approval_request_id: response for response in sent}
    if any(response.approve != given[response.approval_request_id].approve for response in sent):
        raise InvalidRequest("The input both approves and rejects the same request.")
    asked = [await runner.interrupt(caller, interrupt_id) for interrupt_id in given]
    if stray := next((i for i in asked if session_id not in (None, i.session_id)), None):
        raise NotFound(f"There is no approval {stray.id!r} in this conversation.")
    return await _give(runner, caller, asked, {i.id: _answer(i, given[i.id]) for i in asked})


async def take_text(runner: Runner, caller: Caller, reply: TextReply) -> Standing:
    """As `take`, for a reply in words. One that is unclear leaves the run as it is."""
    if reply.answer:
        return await _give(runner, caller, reply.asked, {interrupt.id: reply.answer for interrupt in reply.asked})
    return Standing(await runner.get(caller, reply.asked[0].run_id), None, reply.asked[0].created_at, UNCLEAR_REPLY)


async def _give(runner: Runner, caller: Caller, asked: Sequence[Interrupt], answers: dict[str, Answer]) -> Standing:
    run, after, late = await settle(runner, caller, answers)
    notice = "\n".join(too_late(i) for i in late if _differs(i, answers[i.id]))
    if after:
        taken = {i.id for i in asked} - {i.id for i in late}
        return Standing(run, after.position, max(i.created_at for i in asked if i.id in taken), notice)
    since = max(i.created_at for i in await runner.interrupts_of(caller, run.id) if not i.is_open)
    stopped = run.ended_at or any(i.is_open for i in run.interrupts)
    return Standing(run, None if stopped else run.position, since, notice)


async def check_closed(runner: Runner, caller: Caller, sent: Sequence[ApprovalResponse]) -> None:
    """Answers that new messages follow can only be history. One that is still awaited must not be dropped."""
    for response in sent:
        with suppress(NotFound):
            if (await runner.interrupt(caller, response.approval_request_id)).is_open:
                raise InvalidRequest(ALONE)


def _answer(interrupt: Interrupt, response: ApprovalResponse) -> Answer:
    if interrupt.kind != "question" or not response.approve:
        return Answer(approved=response.approve, note=response.reason)
    answer = read_reply(interrupt, response.reason or "")
    if interrupt.is_open and not answer.approved:
        raise InvalidRequest(f"{interrupt.id} is a question. Give the reply as the reason, or set approve to false.")
    return answer


def _differs(closed: Interrupt, sent: Answer) -> bool:
    stored = closed.answer or Answer(approved=False)
    return (stored.approved, stored.value) != (sent.approved, sent.value)


# A program that uses OpenAI's SDK directly can read either form. Frameworks built on it send a name of their own.
_OPENAI_SDK = re.compile(r"(Async)?(Azure)?OpenAI(Client\w*)?/")


class ResponseStarter:
    def __init__(self, service: PoolService, caller: Caller, body: ResponseRequest, user_agent: str) -> None:
        self._service = service
        self._caller = caller
        self._body = body
        self._sent_guidance = guidance_in(body.input)
        self._form: ApprovalForm = (
            "items" if body.knows_approval_items else "both" if _OPENAI_SDK.match(user_agent) else "text"
        )

    async def begin(self) -> ResponseState:
        service, body = self._service, self._body
        node_for(service, self._caller, body.model)
        previous = (
            await ResponseState.find(service, self._caller, body.previous_response_id)
            if body.previous_response_id
            else None
        )
        session_id, inherited = (
            (previous.run.session_id, previous.stretch.guidance) if previous else await self._named()
        )
        # Some clients repeat their system message in every request.
        added = [sent for sent in self._sent_guidance if all(sent.text != old.text for old in inherited)]
        overtaken, answers = approvals_in(body.input)
        guidance = [*inherited, *added]
        asked = self._request(guidance)
        if answers:
            view = await self._answer(answers, session_id, guidance)
        elif not previous and is_auxiliary(asked):
            view = await self._submit(as_auxiliary(asked), guidance)
            added = []
        else:
            await check_closed(service.runs, self._caller, overtaken)
            answered = await self._answer_in_text(asked.messages, previous, session_id, guidance)
            view = answered or await self._ask(asked, previous, session_id, guidance)
        if body.conversation:
            await keep_guidance(service, view.run.session_id, added)
        if body.stored:
            await service.notes.put(view.run.session_id, NOTE, view.stretch.id, view.stretch.model_dump(mode="json"))
        return view

    async def _named(self) -> tuple[str | None, list[InstructionItem]]:
        """The session that `conversation` names, if it exists yet, and its guidance."""
        if self._body.conversation:
            with suppress(NotFound):
                session = await self._service.sessions.get(self._caller, self._body.conversation)
                return session.id, await guidance_of(self._service, self._caller, session.id)
        return None, []

    async def _answer(
        self, answers: list[ApprovalResponse], session_id: str | None, guidance: list[InstructionItem]
    ) -> ResponseState:
        body = self._body
        if body.conversation and session_id is None:
            raise NotFound(f"There is no conversation {body.conversation!r}.")
        if session_id and messages_in(body.input):  # without a session they are history, which the run has
            raise InvalidRequest(ALONE)
        standing = await take(self._service.runs, self._caller, answers, session_id)
        items = [{"id": f"mcpr_{answer.approval_request_id}", **answer.model_dump()} for answer in answers]
        return await self._after_answer(standing, items, guidance)

    async def _answer_in_text(
        self,
        sent: Sequence[Message],
        previous: ResponseState | None,
        session_id: str | None,
        guidance: list[InstructionItem],
    ) -> ResponseState | None:
        """Take the last message as in Chat Completions, or give None if it is no answer."""
        if self._form == "items" or not sent:
            return None
        shown = [Message("assistant", (Text(question(previous.asked)),))] if previous and previous.asked else []
        approvals = ChatApprovals(self._service, self._caller, None if previous else session_id)
        if (reply := await approvals.read([*shown, *sent])) is None:
            return None
        items = [item for _, item in items_of(sent[-1:], with_data=False)]
        return await self._after_answer(await take_text(self._service.runs, self._caller, reply), items, guidance)

    async def _after_answer(
        self, standing: Standing, items: list[Item], guidance: list[InstructionItem]
    ) -> ResponseState:
        stretch = StoredResponse(
            run_id=standing.run.id,
            echo=self._body.echo(),
            input=items,
            approval_form=self._form,
            guidance=guidance,
            after=standing.after,
            since=standing.since,
            unanswered=standing.unanswered,
            reported=standing.run.usage,
            notice=standing.notice,
        )
        return await ResponseState.of(self._service, self._caller, stretch)

    def _request(self, guidance: list[InstructionItem]) -> RunRequest:
        """As it would be in a session of its own."""
        body = self._body
        return RunRequest(
            node=body.model,
            messages=tuple(messages_in(body.input, with_ids=True)),
            caller=self._caller,
            resent=not body.stored,  # a stored response must hand all its input on to the next
            referable=True,
            detached=bool(body.background),
            options=body.options(each.text for each in guidance),
            origin="openai",
        )

    async def _ask(
        self, asked: RunRequest, previous: ResponseState | None, session_id: str | None, guidance: list[InstructionItem]
    ) -> ResponseState:
        body = self._body
        if not asked.messages:
            raise InvalidRequest("There is nothing to answer: the input needs a user's message or a function's output.")
        transcript: list[Message] = []
        if session_id and (previous or any(isinstance(item, FunctionOutput) for item in body.input)):
            transcript = (await self._service.sessions.history(self._caller, session_id)).messages
        if session := await self._session_after(previous, transcript) if previous else body.conversation:
            asked = replace(asked, session=session, resent=False, messages=tuple(messages_in(body.input, transcript)))
        return await self._submit(replace(asked, auxiliary=is_auxiliary(asked)), guidance)

    async def _submit(self, asked: RunRequest, guidance: list[InstructionItem]) -> ResponseState:
        items = [sent.item for sent in self._sent_guidance]
        items += [item for _, item in items_of(asked.messages, with_data=False)]
        run = await self._service.runs.submit(replace(asked, messages=tuple(without_approvals(asked.messages))))
        echo = self._body.echo()
        return ResponseState(
            StoredResponse(run_id=run.id, echo=echo, input=items, guidance=guidance, approval_form=self._form), run
        )

    async def _session_after(self, previous: ResponseState, transcript: Sequence[Message]) -> str | None:
        """A session that ends where the previous response did: its own or, if that has moved on, a fork."""
        run = previous.run
        if not previous.stopped:
            raise Conflict(f"The response {previous.stretch.id} is still in progress. Wait for it, or cancel it.")
        # Counted in the store, so that of two requests at once only one goes on in the session itself.
        noted = await self._service.notes.update(run.session_id, NOTE, previous.stretch.id, _with_follower)
        if not (kept := previous.through_end(transcript) or [m for m in transcript if m.created_at < run.created_at]):
            return None
        asked = {interrupt.id for interrupt in previous.asked}
        line = await self._service.runs.unfinished(self._caller, run.session_id)
        idle = all(any(interrupt.id in asked for interrupt in ahead.interrupts) for ahead in line)
        if noted and noted["followers"] == 1 and idle and kept[-1].id == transcript[-1].id:
            return run.session_id
        return (await self._service.sessions.fork(self._caller, run.session_id, at=kept[-1].id)).id


def _with_follower(note: dict[str, Any] | None) -> dict[str, Any] | None:
    return note and {**note, "followers": note["followers"] + 1}


class RetrievalQuery(BaseModel):
    stream: bool = False
    starting_after: NonNegativeInt | None = None


class ResponseEndpoints:
    def __init__(self, service: PoolService) -> None:
        self._service = service

    def routes(self) -> list[Route]:
        # With the prefix in the path, `compact` and the other endpoints that we lack are a 404 and not a 405.
        one = "/v1/responses/resp_{key}"
        return [
            Route("/v1/responses", naming_fields(self.create), methods=["POST"]),
            Route(one, naming_fields(self.retrieve)),
            Route(one, self.delete, methods=["DELETE"]),
            Route(f"{one}/cancel", self.cancel, methods=["POST"]),
            Route(f"{one}/input_items", naming_fields(self.input_items)),
        ]

    async def create(self, request: Request) -> Response:
        body = await read_body(request, ResponseRequest)
        body.input = await resolved(self._service, caller_of(request), body.input)
        view = await ResponseStarter(
            self._service, caller_of(request), body, request.headers.get("user-agent", "")
        ).begin()
        owns = view.stretch.since is None
        if body.stream:
            return await self._stream(request, view, -1, owns=owns)
        if body.background and not view.stopped:
            return as_response(resource(view.stretch, "queued"), _headers(view))
        try:
            told = await while_connected(request.receive, self._tell(request, view, ResponseConverter(view), owns=owns))
        except Unavailable as error:  # not the usual refusal, which the SDKs would repeat
            return OpenAiError.of(Failure("interrupted", str(error))).response(_headers(view))
        return told.error.response(_headers(view)) if told.error else as_response(told.response, _headers(view))

    async def retrieve(self, request: Request) -> Response:
        query = read_query(request, RetrievalQuery)
        view = await self._find(request)
        if query.stream:
            if query.starting_after is not None and view.pruned:
                raise InvalidBody("starting_after: The response's events are no longer kept.", "starting_after")
            return await self._stream(request, view, -1 if query.starting_after is None else query.starting_after)
        if not view.stopped:
            status = "queued" if view.run.status == "queued" else "in_progress"
            return as_response(resource(view.stretch, status), _headers(view))
        return await self._outcome(request, view)

    async def cancel(self, request: Request) -> Response:
        view = await self._find(request)
        await self._stop(request, view)
        return await self._outcome(request, view)

    async def delete(self, request: Request) -> Response:
        view = await self._find(request)
        await self._stop(request, view)
        await self._service.notes.put(view.run.session_id, NOTE, view.stretch.id, None)
        return as_response({"id": view.stretch.id, "object": "response", "deleted": True})

    async def input_items(self, request: Request) -> Response:
        return page_of((await self._find(request)).stretch.input, request)

    async def _find(self, request: Request) -> ResponseState:
        return await ResponseState.find(self._service, caller_of(request), f"resp_{request.path_params['key']}")

    async def _stop(self, request: Request, view: ResponseState) -> None:
        if not view.stopped:
            await self._service.runs.cancel(caller_of(request), view.run.id)

    async def _outcome(self, request: Request, view: ResponseState) -> Response:
        return as_response((await self._tell(request, view, ResponseConverter(view))).response, _headers(view))

    async def _stream(
        self, request: Request, view: ResponseState, starting_after: int, *, owns: bool = False
    ) -> Response:
        converter = ResponseConverter(view, starting_after)
        if after := _start_in_log(view):
            runner = self._service.runs
            return EventStream(runner, view.rewound, converter, after=after, owns=owns, headers=_headers(view))
        frames = (await self._tell(request, view, converter)).flush()
        return Response(frames, headers={**HEADERS, **_headers(view)}, media_type=EventStream.media_type)

    async def _tell(
        self, request: Request, view: ResponseState, converter: ResponseConverter, *, owns: bool = False
    ) -> ResponseConverter:
        """Give the converter the whole stretch, waiting for its end if need be."""
        run = view.run
        if after := _start_in_log(view):
            await RunFollower(self._service.runs, view.rewound, converter.take, after=after, owns=owns).follow()
        else:
            transcript = await self._service.sessions.messages(caller_of(request), run.session_id, run_id=run.id)
            for event in view.retold(transcript):
                converter.take(event, run.cursor)
        return converter


def _start_in_log(view: ResponseState) -> Cursor | None:
    return None if view.stretch.after is None or view.pruned else Cursor(view.run.id, view.stretch.after)


def _headers(view: ResponseState) -> dict[str, str]:
    return {SESSION_HEADER: view.run.session_id}
