"""Turns a request into a stretch: of a new run in the right session, or of a waiting run that it answers."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from agentpool.errors import Conflict, InvalidRequest, NotFound
from agentpool.messages import Message, Text
from agentpool.pool import AgentPool
from agentpool.requests import Caller, RunRequest
from agentpool.runs.histories import read_history
from agentpool_server.auxiliary import as_auxiliary, is_auxiliary
from agentpool_server.openai_api_server.catalogue import node_for
from agentpool_server.openai_api_server.chat.approvals import ChatApprovals
from agentpool_server.openai_api_server.chat.questions import question, without_approvals
from agentpool_server.openai_api_server.responses.approvals import ALONE, Standing, check_closed, take, take_text
from agentpool_server.openai_api_server.responses.conversations import guidance_of, keep_guidance
from agentpool_server.openai_api_server.responses.inputs import (
    ApprovalResponse,
    FunctionOutput,
    approvals_in,
    messages_in,
)
from agentpool_server.openai_api_server.responses.items import InstructionItem, Item, guidance_in, items_of
from agentpool_server.openai_api_server.responses.request import ResponseRequest
from agentpool_server.openai_api_server.responses.stretch import NOTE, ApprovalForm, ResponseState, StoredResponse

# A program that uses OpenAI's SDK directly can read either form. Frameworks built on it send a name of their own.
_OPENAI_SDK = re.compile(r"(Async)?(Azure)?OpenAI(Client\w*)?/")


class ResponseStarter:
    def __init__(self, pool: AgentPool, caller: Caller, body: ResponseRequest, user_agent: str) -> None:
        self._pool = pool
        self._caller = caller
        self._body = body
        self._sent_guidance = guidance_in(body.input)
        self._form: ApprovalForm = (
            "items" if body.knows_approval_items else "both" if _OPENAI_SDK.match(user_agent) else "text"
        )

    async def begin(self) -> ResponseState:
        pool, body = self._pool, self._body
        node_for(pool, self._caller, body.model)
        previous = (
            await ResponseState.find(pool, self._caller, body.previous_response_id)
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
            await check_closed(pool.runner, self._caller, overtaken)
            answered = await self._answer_in_text(asked.messages, previous, session_id, guidance)
            view = answered or await self._ask(asked, previous, session_id, guidance)
        if body.conversation:
            await keep_guidance(pool, view.run.session_id, added)
        if body.stored:
            await pool.notes.put(view.run.session_id, NOTE, view.stretch.id, view.stretch.model_dump(mode="json"))
        return view

    async def _named(self) -> tuple[str | None, list[InstructionItem]]:
        """The session that `conversation` names, if it exists yet, and its guidance."""
        if self._body.conversation:
            with suppress(NotFound):
                session = await self._pool.sessions.get(self._caller, self._body.conversation)
                return session.id, await guidance_of(self._pool, self._caller, session.id)
        return None, []

    async def _answer(
        self, answers: list[ApprovalResponse], session_id: str | None, guidance: list[InstructionItem]
    ) -> ResponseState:
        body = self._body
        if body.conversation and session_id is None:
            raise NotFound(f"There is no conversation {body.conversation!r}.")
        if session_id and messages_in(body.input):  # without a session they are history, which the run has
            raise InvalidRequest(ALONE)
        standing = await take(self._pool.runner, self._caller, answers, session_id)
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
        approvals = ChatApprovals(self._pool, self._caller, None if previous else session_id)
        if (reply := await approvals.read([*shown, *sent])) is None:
            return None
        items = [item for _, item in items_of(sent[-1:], with_data=False)]
        return await self._after_answer(await take_text(self._pool.runner, self._caller, reply), items, guidance)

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
        return await ResponseState.of(self._pool, self._caller, stretch)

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
            transcript = (await read_history(self._pool.get_context().storage, self._caller, session_id)).messages
        if session := await self._session_after(previous, transcript) if previous else body.conversation:
            asked = replace(asked, session=session, resent=False, messages=tuple(messages_in(body.input, transcript)))
        return await self._submit(replace(asked, auxiliary=is_auxiliary(asked)), guidance)

    async def _submit(self, asked: RunRequest, guidance: list[InstructionItem]) -> ResponseState:
        items = [sent.item for sent in self._sent_guidance]
        items += [item for _, item in items_of(asked.messages, with_data=False)]
        run = await self._pool.runner.submit(replace(asked, messages=tuple(without_approvals(asked.messages))))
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
        noted = await self._pool.notes.update(run.session_id, NOTE, previous.stretch.id, _with_follower)
        if not (kept := previous.through_end(transcript) or [m for m in transcript if m.created_at < run.created_at]):
            return None
        asked = {interrupt.id for interrupt in previous.asked}
        line = await self._pool.runner.unfinished(self._caller, run.session_id)
        idle = all(any(interrupt.id in asked for interrupt in ahead.interrupts) for ahead in line)
        if noted and noted["followers"] == 1 and idle and kept[-1].id == transcript[-1].id:
            return run.session_id
        return (await self._pool.sessions.fork(self._caller, run.session_id, at=kept[-1].id)).id


def _with_follower(note: dict[str, Any] | None) -> dict[str, Any] | None:
    return note and {**note, "followers": note["followers"] + 1}
