"""Turns a request into a stretch: of a new run in the right session, or of a waiting run that it answers."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from agentpool.errors import Conflict, InvalidRequest, NotFound
from agentpool.messages import Message
from agentpool.pool import AgentPool
from agentpool.requests import Caller, RunRequest
from agentpool.runs.histories import read_history
from agentpool_server.openai_api_server.catalogue import node_for
from agentpool_server.openai_api_server.responses.approvals import ALONE, check_closed, take
from agentpool_server.openai_api_server.responses.conversations import guidance_of, keep_guidance
from agentpool_server.openai_api_server.responses.inputs import (
    ApprovalResponse,
    FunctionOutput,
    approvals_in,
    messages_in,
)
from agentpool_server.openai_api_server.responses.items import Guidance, guidance_in, items_of
from agentpool_server.openai_api_server.responses.request import ResponseRequest
from agentpool_server.openai_api_server.responses.stretch import NOTE, Stretch, View


class Intake:
    def __init__(self, pool: AgentPool, caller: Caller, body: ResponseRequest) -> None:
        self._pool = pool
        self._caller = caller
        self._body = body
        self._sent_guidance = guidance_in(body.input)

    async def begin(self) -> View:
        pool, body = self._pool, self._body
        node_for(pool, self._caller, body.model)
        previous = await View.find(pool, self._caller, body.previous_response_id) if body.previous_response_id else None
        session_id, inherited = (
            (previous.run.session_id, previous.stretch.guidance) if previous else await self._named()
        )
        # Some clients repeat their system message in every request.
        added = [sent for sent in self._sent_guidance if all(sent.text != old.text for old in inherited)]
        overtaken, answers = approvals_in(body.input)
        if answers:
            view = await self._answer(answers, session_id, [*inherited, *added])
        else:
            await check_closed(pool.runner, self._caller, overtaken)
            view = await self._ask(previous, session_id, [*inherited, *added])
        if body.conversation:
            await keep_guidance(pool, view.run.session_id, added)
        if body.stored:
            await pool.notes.put(view.run.session_id, NOTE, view.stretch.id, view.stretch.model_dump(mode="json"))
        return view

    async def _named(self) -> tuple[str | None, list[Guidance]]:
        """The session that `conversation` names, if it exists yet, and its guidance."""
        if self._body.conversation:
            with suppress(NotFound):
                session = await self._pool.sessions.get(self._caller, self._body.conversation)
                return session.id, await guidance_of(self._pool, self._caller, session.id)
        return None, []

    async def _answer(self, answers: list[ApprovalResponse], session_id: str | None, guidance: list[Guidance]) -> View:
        body = self._body
        if body.conversation and session_id is None:
            raise NotFound(f"There is no conversation {body.conversation!r}.")
        if session_id and messages_in(body.input):  # without a session they are history, which the run has
            raise InvalidRequest(ALONE)
        standing = await take(self._pool.runner, self._caller, answers, session_id)
        stretch = Stretch(
            run_id=standing.run.id,
            echo=body.echo(),
            input=[{"id": f"mcpr_{answer.approval_request_id}", **answer.model_dump()} for answer in answers],
            guidance=guidance,
            after=standing.after,
            since=standing.since,
            unanswered=standing.unanswered,
            reported=standing.run.usage,
            notice=standing.notice,
        )
        return await View.of(self._pool, self._caller, stretch)

    async def _ask(self, previous: View | None, session_id: str | None, guidance: list[Guidance]) -> View:
        body = self._body
        options = body.options(each.text for each in guidance)
        transcript: list[Message] = []
        if session_id and (previous or any(isinstance(item, FunctionOutput) for item in body.input)):
            transcript = (await read_history(self._pool.get_context().storage, self._caller, session_id)).messages
        messages = messages_in(body.input, transcript)
        if not messages:
            raise InvalidRequest("There is nothing to answer: the input needs a user's message or a function's output.")
        session = await self._session_after(previous, transcript) if previous else body.conversation
        asked = RunRequest(
            node=body.model,
            messages=tuple(messages),
            caller=self._caller,
            session=session,
            resent=session is None and not body.stored,  # a stored response must hand all its input on to the next
            detached=bool(body.background),
            options=options,
            origin="openai",
        )
        items = [sent.item for sent in self._sent_guidance] + [item for _, item in items_of(messages, with_data=False)]
        run = await self._pool.runner.submit(asked)
        return View(Stretch(run_id=run.id, echo=body.echo(), input=items, guidance=guidance), run)

    async def _session_after(self, previous: View, transcript: Sequence[Message]) -> str | None:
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
