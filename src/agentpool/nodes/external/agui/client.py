"""A turn as runs of the remote agent: one, and another after each round of answers. Hanging up cancels a run."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from uuid import uuid4

import httpx2
from ag_ui import core as ag
from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json

from agentpool.interrupts import Answer
from agentpool.manifest import AguiAgentConfig
from agentpool.messages import ChatMessage, Usage, as_json
from agentpool.nodes.external import unrepeatable
from agentpool.nodes.external.agui.interrupts import question_of, resume_entry, sendable
from agentpool.nodes.external.agui.reader import AguiEventReader, state_of
from agentpool.nodes.external.agui.thread import AguiRemoteThread
from agentpool.nodes.external.remote.questions import RemoteQuestion, answers_in, pose, settle
from agentpool.nodes.external.remote.server import RemoteServer, drain
from agentpool.nodes.turn import Turn

_EVENT: TypeAdapter[ag.BaseEvent] = TypeAdapter(ag.Event)
_MAX_EVENT_SIZE = 64 * 2**20  # a snapshot holds the whole thread, with its files


class AguiClient:
    def __init__(self, name: str, config: AguiAgentConfig) -> None:
        self._name = name
        self._server = RemoteServer(name, config.endpoint, config.headers, config.timeout)

    async def answer(self, turn: Turn) -> ChatMessage[Any]:
        async with unrepeatable(turn):
            thread = await AguiRemoteThread.of(turn)
            if not (answered := answers_in(turn)):
                thread.add_input(turn)
            try:
                while (finished := await self._run(turn, thread, answered)) is None:
                    answered = answers_in(turn)
            finally:  # also after a failure, so that the agent learns which of its calls ran
                await thread.save(turn)
            return _reply(turn, thread, finished.result)

    async def aclose(self) -> None:
        await self._server.http.aclose()

    async def _run(
        self, turn: Turn, thread: AguiRemoteThread, answered: Sequence[tuple[RemoteQuestion, Answer]]
    ) -> ag.RunFinishedEvent | None:
        """Give the run's last event, or pose its questions and give None."""
        answered = [(question, sendable(question, answer)) for question, answer in answered]
        for question, answer in answered:
            settle(turn, question, answer)
        reader = AguiEventReader(
            turn, thread, {question.call.id for question, answer in answered if not answer.approved}
        )
        ending = await self._stream(_input_of(turn, thread, [resume_entry(*pair) for pair in answered]), reader)
        reader.record_calls()
        turn.add_usage(sum(map(_usage_of, ending.usage or ()), Usage()))
        if isinstance(ending, ag.RunErrorEvent):
            raise self._server.error("failed", words=ending.message)
        thread.waits, thread.untried = False, []
        match ending.outcome:
            case ag.RunFinishedInterruptOutcome(interrupts=interrupts):
                pose(turn, [question_of(one, reader.open_call(one.tool_call_id), self._name) for one in interrupts])
                thread.waits = True
                return None
            case ag.RunFinishedCancelledOutcome():
                raise self._server.error("cancelled the run by itself", "cancelled")
            case ag.RunFinishedSuccessOutcome(pending_tool_call_ids=[_, *_]):
                raise self._server.error("called a tool of its own front end, and none was offered")
            case _:
                return ending

    async def _stream(self, asked: ag.RunAgentInput, reader: AguiEventReader) -> ag.RunFinishedEvent | ag.RunErrorEvent:
        body = as_json(asked.model_dump(by_alias=True, exclude_none=True))
        server, headers = self._server, {"accept": "text/event-stream"}
        with server.explained():
            async with server.http.stream("POST", server.url, json=body, headers=headers) as response:
                if not response.is_success:
                    await response.aread()
                    response.raise_for_status()
                frames = aiter(httpx2.EventSource(response, _MAX_EVENT_SIZE))
                async for frame in frames:
                    event = self._parse(frame.data)
                    if isinstance(event, ag.RunFinishedEvent | ag.RunErrorEvent):
                        await drain(frames)
                        return event
                    if event:
                        reader.read(event)
        raise server.cut()

    def _parse(self, data: str) -> ag.BaseEvent | None:
        """None for an event of a kind that this version of AG-UI lacks."""
        try:
            return _EVENT.validate_json(data) if data else None
        except ValidationError as error:
            problem = error.errors()[0]
            if problem["type"] == "union_tag_invalid" and not problem["loc"]:
                return None
            words = f"{'.'.join(map(str, problem['loc']))} {problem['msg']}"
            raise self._server.error("sent an event that is not AG-UI", words=words) from None


def _input_of(turn: Turn, thread: AguiRemoteThread, resume: list[ag.ResumeEntry]) -> ag.RunAgentInput:
    given = {"Instructions": turn.options.instructions, "Context": turn.options.context}
    return ag.RunAgentInput(
        thread_id=thread.id,
        run_id=str(uuid4()),
        protocol_version="1.0",
        state=state_of(turn),
        messages=thread.messages,
        tools=[],
        context=[ag.Context(description=name, value=text) for name, text in given.items() if text],
        forwarded_props={},
        resume=resume or None,
    )


def _reply(turn: Turn, thread: AguiRemoteThread, result: Any) -> ChatMessage[Any]:
    """A `result` beside a text is the answer only if it is that text as data. Others use it for remarks."""
    if not (text := thread.last_word):
        return ChatMessage("" if result is None else result)
    with suppress(ValueError):
        if result is not None and from_json(text) == result:
            return ChatMessage(result)
    turn.transcript.finish_message()
    # An agent may end on a tool call. Its user has then seen all that it said, but a team still needs an answer.
    said = any(message.text == text for message in turn.transcript.own)
    return ChatMessage("" if said and not (turn.transcript.answered or turn.parent) else text)


def _usage_of(used: ag.TokenUsage) -> Usage:
    counts = used.input_tokens, used.output_tokens, used.cached_input_tokens, used.reasoning_tokens
    return Usage(1, *(count or 0 for count in counts))
