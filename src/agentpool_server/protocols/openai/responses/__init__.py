"""The Responses API: `/v1/responses`. A response covers one run segment: of a new run, or of a run that it answers."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

from pydantic import BaseModel, NonNegativeInt
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from agentpool.errors import Conflict, Failure, InvalidRequest, NotFound, Unavailable
from agentpool.interrupts import Answer, Interrupt
from agentpool.messages import Message, Text
from agentpool.requests import Caller, RunRequest
from agentpool.service import PoolService, RunSegment
from agentpool_server.protocols.openai.errors import OpenAiError, find_model, with_error_params
from agentpool_server.protocols.openai.responses.converter import ResponseConverter, response_object
from agentpool_server.protocols.openai.responses.items import (
    InstructionItem,
    Item,
    instructions_in,
    items_of,
    page_response,
)
from agentpool_server.protocols.openai.responses.request import (
    ApprovalResponse,
    FunctionOutput,
    ResponseRequest,
    approvals_in,
    messages_in,
)
from agentpool_server.protocols.openai.responses.stored import (
    RESPONSE_NOTE,
    ApprovalForm,
    StoredResponse,
    as_reference,
    load_input,
    load_instructions,
    load_response,
    resolve_references,
    store_instructions,
)
from agentpool_server.shared.chat_approvals import TextReplyReader, conflict_notice, interrupt_prompt, without_approvals
from agentpool_server.shared.inputs import as_auxiliary, is_auxiliary
from agentpool_server.shared.sessions import find_session, interrupt_in
from agentpool_server.shared.streams import SegmentEvents
from agentpool_server.shared.text_approvals import UNCLEAR_REPLY, read_reply
from agentpool_server.shared.web import (
    SESSION_HEADER,
    InvalidBody,
    caller_of,
    json_response,
    read_chat_body,
    read_query,
    while_connected,
)

ANSWER_FIRST = "Send an mcp_approval_response without new messages. Send the messages in the next request."

# A program that uses OpenAI's SDK directly can read either form of approval. Frameworks send their own user agent.
_OPENAI_SDK = re.compile(r"(Async)?(Azure)?OpenAI(Client\w*)?/")


class RetrievalQuery(BaseModel):
    stream: bool = False
    starting_after: NonNegativeInt | None = None


class ResponseEndpoints:
    def __init__(self, service: PoolService) -> None:
        self._service = service

    def routes(self) -> list[Route]:
        # With the prefix in the path, unsupported endpoints such as `compact` give 404 and not 405.
        single = "/v1/responses/resp_{key}"
        return [
            Route("/v1/responses", with_error_params(self.create), methods=["POST"]),
            Route(single, with_error_params(self.retrieve)),
            Route(single, self.delete, methods=["DELETE"]),
            Route(f"{single}/cancel", self.cancel, methods=["POST"]),
            Route(f"{single}/input_items", with_error_params(self.input_items)),
        ]

    async def create(self, request: Request) -> Response:
        body = await read_chat_body(request, ResponseRequest)
        caller = caller_of(request, end_user=body.user)
        body.input = await resolve_references(self._service, caller, body.input)
        starter = ResponseStarter(self._service, caller, body, request.headers.get("user-agent", ""))
        stored, segment = await starter.start()
        headers, events = _headers(segment), self._events(caller, segment, owns=segment.is_first)
        if body.stream:
            return await events.stream(ResponseConverter(stored, segment, caller, -1), headers)
        if body.background and not segment.has_ended:
            return json_response(response_object(stored, "queued"), headers)
        converter = ResponseConverter(stored, segment, caller)
        try:
            await while_connected(request.receive, events.follow(converter.add))
        except Unavailable as error:  # not the usual 503, which the SDKs would retry
            return OpenAiError.from_failure(Failure("interrupted", str(error))).response(headers)
        return converter.error.response(headers) if converter.error else json_response(converter.response, headers)

    async def retrieve(self, request: Request) -> Response:
        query, caller = read_query(request, RetrievalQuery), caller_of(request)
        stored, segment = await self._load(request)
        if query.stream:
            if query.starting_after is not None and segment.is_pruned:
                raise InvalidBody("starting_after: The response's events are no longer kept.", "starting_after")
            starting_after = -1 if query.starting_after is None else query.starting_after
            converter = ResponseConverter(stored, segment, caller, starting_after)
            return await self._events(caller, segment).stream(converter, _headers(segment))
        if not segment.has_ended:
            status = "queued" if segment.run.status == "queued" else "in_progress"
            return json_response(response_object(stored, status), _headers(segment))
        return await self._final_response(caller, stored, segment)

    async def cancel(self, request: Request) -> Response:
        stored, segment = await self._load_and_cancel(request)
        return await self._final_response(caller_of(request), stored, segment)

    async def delete(self, request: Request) -> Response:
        stored, segment = await self._load_and_cancel(request)
        await self._service.notes.put(segment.run.session_id, RESPONSE_NOTE, stored.id, None)
        return json_response({"id": stored.id, "object": "response", "deleted": True})

    async def input_items(self, request: Request) -> Response:
        stored, segment = await self._load(request)
        return page_response(await load_input(self._service, caller_of(request), stored, segment), request)

    async def _load(self, request: Request) -> tuple[StoredResponse, RunSegment]:
        return await load_response(self._service, caller_of(request), f"resp_{request.path_params['key']}")

    async def _load_and_cancel(self, request: Request) -> tuple[StoredResponse, RunSegment]:
        stored, segment = await self._load(request)
        if not segment.has_ended:
            await self._service.runs.cancel(caller_of(request), segment.run.id)
        return stored, segment

    async def _final_response(self, caller: Caller, stored: StoredResponse, segment: RunSegment) -> Response:
        converter = ResponseConverter(stored, segment, caller)
        await self._events(caller, segment).follow(converter.add)
        return json_response(converter.response, _headers(segment))

    def _events(self, caller: Caller, segment: RunSegment, *, owns: bool = False) -> SegmentEvents:
        """A response ends at its segment's wait, even if that has been answered since."""
        return SegmentEvents(self._service, caller, replace(segment, run=segment.run_at_start), owns, replays=True)


class ResponseStarter:
    """Handles one request to create a response: answers a waiting run, or submits a new run to the right session."""

    def __init__(self, service: PoolService, caller: Caller, body: ResponseRequest, user_agent: str) -> None:
        self._service = service
        self._runner = service.runs
        self._caller = caller
        self._body = body
        self._node = find_model(service, caller, body.model)
        self._approval_form: ApprovalForm = (
            "items" if body.supports_approval_items else "both" if _OPENAI_SDK.match(user_agent) else "text"
        )
        self._sent_instructions = instructions_in(body.input)
        self._instructions: list[InstructionItem] = []
        """All that apply: those inherited from the previous response or the conversation, then the new ones."""
        self._previous: RunSegment | None = None
        self._session_id: str | None = None
        """The session of the previous response or of the conversation, if it exists yet."""

    async def start(self) -> tuple[StoredResponse, RunSegment]:
        service, body = self._service, self._body
        inherited = await self._load_context()
        # Some clients repeat their system message in every request.
        added = [sent for sent in self._sent_instructions if all(sent.text != old.text for old in inherited)]
        self._instructions = [*inherited, *added]
        followed, answers = approvals_in(body.input)
        run_request = self._run_request()
        if answers:
            stored, segment = await self._answer_with_items(answers)
        elif not self._previous and is_auxiliary(run_request):
            stored, segment = await self._submit(as_auxiliary(run_request))
            added = []
        else:
            await self._check_closed(followed)
            answered = await self._answer_with_text(run_request.messages)
            stored, segment = answered or await self._submit(await self._in_session(run_request))
        if body.conversation:
            await store_instructions(service, segment.run.session_id, added)
        if body.stored:
            await service.notes.put(segment.run.session_id, RESPONSE_NOTE, stored.id, stored.model_dump(mode="json"))
        return stored, segment

    async def _load_context(self) -> list[InstructionItem]:
        """Find the previous response or the conversation, and return the instructions to inherit from it."""
        service, body = self._service, self._body
        if body.previous_response_id:
            stored, self._previous = await load_response(service, self._caller, body.previous_response_id)
            self._session_id = self._previous.run.session_id
            return stored.guidance
        if session := await find_session(service, self._caller, body.conversation):
            self._session_id = session.id
            return await load_instructions(service, self._caller, session.id)
        return []

    async def _answer_with_items(self, sent: Sequence[ApprovalResponse]) -> tuple[StoredResponse, RunSegment]:
        body, session_id = self._body, self._session_id
        if body.conversation and session_id is None:
            raise NotFound(f"There is no conversation {body.conversation!r}.")
        if session_id and messages_in(body.input):  # without a session they are history, which the run already has
            raise InvalidRequest(ANSWER_FIRST)
        by_id = {response.approval_request_id: response for response in sent}
        if any(response.approve != by_id[response.approval_request_id].approve for response in sent):
            raise InvalidRequest("The input both approves and rejects the same request.")
        interrupts = [await interrupt_in(self._runner, self._caller, session_id, named) for named in by_id]
        answers = {interrupt.id: _read_answer(interrupt, by_id[interrupt.id]) for interrupt in interrupts}
        segment = await self._runner.answer_open(self._caller, answers)
        items = [{"id": f"mcpr_{response.approval_request_id}", **response.model_dump()} for response in sent]
        return self._response(segment, items, conflict_notice(segment.late, answers))

    async def _answer_with_text(self, sent: Sequence[Message]) -> tuple[StoredResponse, RunSegment] | None:
        """Read the last message as a reply, as Chat Completions does. Returns None if it is an ordinary message."""
        if self._approval_form == "items" or not sent:
            return None
        previous = self._previous
        waiting = previous.interrupts if previous else []
        shown = [Message("assistant", (Text(interrupt_prompt(waiting, self._caller)),))] if waiting else []
        reader = TextReplyReader(self._service, self._caller, None if previous else self._session_id)
        if (reply := await reader.read([*shown, *sent])) is None:
            return None
        segment = await reply.submit(self._runner, self._caller)
        notice = UNCLEAR_REPLY
        if reply.answer:
            notice = conflict_notice(segment.late, {interrupt.id: reply.answer for interrupt in reply.interrupts})
        return self._response(segment, [item for _, item in items_of(sent[-1:], with_data=False)], notice)

    async def _check_closed(self, followed: Sequence[ApprovalResponse]) -> None:
        """Approval responses that new messages follow count as history. One that is still needed must not be lost."""
        for response in followed:
            with suppress(NotFound):
                if (await self._runner.interrupt(self._caller, response.approval_request_id)).is_open:
                    raise InvalidRequest(ANSWER_FIRST)

    def _run_request(self) -> RunRequest:
        """The request for a run in a new session."""
        body = self._body
        return RunRequest(
            node=body.model,
            messages=tuple(messages_in(body.input, with_ids=True)),
            caller=self._caller,
            resent=not body.stored,  # a stored response must pass all its input on to the next response
            referable=True,
            catches_up=True,
            detached=bool(body.background),
            options=body.options(instruction.text for instruction in self._instructions),
            origin="openai",
        )

    async def _in_session(self, run_request: RunRequest) -> RunRequest:
        """Direct the request to the conversation, or to a session that continues the previous response."""
        body, previous = self._body, self._previous
        if not run_request.messages:
            raise InvalidRequest("There is nothing to answer: the input needs a user's message or a function's output.")
        transcript: list[Message] = []
        if self._session_id and previous:
            transcript = await self._service.sessions.messages_since(self._caller, self._session_id, previous.run.id)
        elif self._session_id and any(isinstance(item, FunctionOutput) for item in body.input):
            transcript = (await self._service.sessions.history(self._caller, self._session_id)).messages
        if session := await self._session_after(previous, transcript) if previous else body.conversation:
            messages = tuple(messages_in(body.input, transcript))
            run_request = replace(run_request, session=session, resent=False, messages=messages)
        return replace(run_request, auxiliary=is_auxiliary(run_request))

    async def _session_after(self, previous: RunSegment, transcript: Sequence[Message]) -> str | None:
        """A session that ends where the previous response did: its own or, if that has more messages, a fork."""
        run, response_id = previous.run, self._body.previous_response_id or ""
        if not previous.has_ended:
            raise Conflict(f"The response {response_id} is still in progress. Wait for it, or cancel it.")
        # Counted in the store, so that only one of two concurrent requests continues the session itself.
        note = await self._service.notes.update(run.session_id, RESPONSE_NOTE, response_id, _count_follower)
        kept = previous.messages_to_end(transcript) or [m for m in transcript if m.created_at < run.created_at]
        if not kept:
            return None
        waiting = {interrupt.id for interrupt in previous.interrupts}
        unfinished = await self._runner.unfinished(self._caller, run.session_id)
        # A run that waited for someone else may have gone on since. Its outcome is told in the next response.
        unseen = (await self._service.sessions.get(self._caller, run.session_id)).unseen_runs
        is_idle = all(other.id in unseen or any(i.id in waiting for i in other.interrupts) for other in unfinished)
        later = takewhile(lambda message: message.id != kept[-1].id, reversed(transcript))
        if note and note["followers"] == 1 and is_idle and all(message.run_id in unseen for message in later):
            return run.session_id
        return (await self._service.sessions.fork(self._caller, run.session_id, at=kept[-1].id)).id

    async def _submit(self, run_request: RunRequest) -> tuple[StoredResponse, RunSegment]:
        items = [instruction.item for instruction in self._sent_instructions]
        items += [item for _, item in items_of(run_request.messages, with_data=False)]
        if self._service.has_before_hooks(self._node):
            items = [as_reference(item) if item.get("role") == "user" else item for item in items]
        run = await self._runner.submit(replace(run_request, messages=tuple(without_approvals(run_request.messages))))
        return self._response(RunSegment.first(run), items)

    def _response(self, segment: RunSegment, items: list[Item], notice: str = "") -> tuple[StoredResponse, RunSegment]:
        stored = StoredResponse(
            start=segment.start,
            echo=self._body.echo(),
            input=items,
            guidance=self._instructions,
            notice=notice,
            approval_form=self._approval_form,
        )
        return stored, segment


def _read_answer(interrupt: Interrupt, response: ApprovalResponse) -> Answer:
    if not interrupt.takes_reply or not response.approve:
        return Answer(approved=response.approve, note=response.reason)
    answer = read_reply(interrupt, response.reason or "")
    if interrupt.is_open and not answer.approved:
        raise InvalidRequest(f"{interrupt.id} is a question. Give the reply as the reason, or set approve to false.")
    return answer


def _count_follower(note: dict[str, Any] | None) -> dict[str, Any] | None:
    return note and {**note, "followers": note["followers"] + 1}


def _headers(segment: RunSegment) -> dict[str, str]:
    return {SESSION_HEADER: segment.run.session_id}
