"""The one abstraction: something with a name that answers a message."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import anyio

from agentpool.errors import InvalidRequest, RunError, Unavailable
from agentpool.events import Ending, Event, RunCancelled, RunCompleted, RunFailed, RunWaiting
from agentpool.interrupts import AnswerNeeded
from agentpool.messages import ChatMessage, File, Message, Reply, as_json, as_text
from agentpool.nodes.host import HostContext
from agentpool.requests import RunRequest

if TYPE_CHECKING:
    from agentpool.nodes.turn import Turn

TIn = TypeVar("TIn", contravariant=True)
TOut = TypeVar("TOut", covariant=True)


class MessageNode(ABC, Generic[TIn, TOut]):
    """A kind of node implements `process()`. Callers use `run()` and `run_stream()`.

    A node is built once and holds nothing of any conversation: all of that is in the `Turn`.
    """

    kind = "custom"

    def __init__(self, name: str, *, description: str | None = None, display_name: str | None = None) -> None:
        self.name = name
        self.description = description
        self.display_name = display_name or name
        self._host: HostContext | None = None

    @abstractmethod
    async def process(self, turn: Turn) -> TOut | ChatMessage[TOut]:
        """Answer `turn.input`.

        After an approval or a crash this is called again from the top, with what the turn had recorded.

        Raises:
            RunError: To fail with a message that the caller may see.
        """

    @property
    def output_schema(self) -> dict[str, Any] | None:
        """The JSON Schema of the answer's content, or None for text."""
        return None

    def restore(self, reply: Reply) -> ChatMessage[TOut]:
        """Give a stored reply, whose content is JSON, its Python type back."""
        return reply

    def lifespan(self) -> AbstractAsyncContextManager[object]:
        """Hold what the node needs for as long as its pool runs."""
        return nullcontext()

    @property
    def host_context(self) -> HostContext:
        if self._host is None:
            raise Unavailable(f"{self.name!r} is in no pool. Add it with `pool.register()` before the pool starts.")
        return self._host

    def bind(self, host: HostContext) -> None:
        """Called by the pool that the node joins."""
        if not re.fullmatch(r"\w[\w.-]{0,63}", self.name, re.ASCII):
            raise InvalidRequest(f"{self.name!r} cannot name a node: use up to 64 letters, digits, `_`, `.` and `-`.")
        if self._host is not None and self._host.runner is not host.runner:
            raise InvalidRequest(f"{self.name!r} already belongs to another pool.")
        self._host = host

    async def run(self, prompt: TIn, *, session_id: str | None = None, files: Sequence[File] = ()) -> ChatMessage[TOut]:
        """Answer a prompt, in the session with this id or alias, or else in a new one.

        Raises:
            RunError: The run failed or was cancelled.
            AnswerNeeded: The run waits for an approval.
        """
        last = None
        async with aclosing(self.run_stream(prompt, session_id=session_id, files=files)) as events:
            async for event in events:
                last = event
        return self.restore(reply_of(last))

    async def run_stream(
        self, prompt: TIn, *, session_id: str | None = None, files: Sequence[File] = ()
    ) -> AsyncGenerator[Event]:
        """Yield a run's events until it ends or waits. Closing the generator before that cancels the run."""
        host = self.host_context
        request = RunRequest(
            node=self.name,
            messages=(Message.user(as_text(prompt), *files),),
            data=None if isinstance(prompt, str) else as_json(prompt),
            caller=host.local_caller,
            session=session_id,
        )
        run = await host.runner.submit(request, node=None if self._host else self)
        stopped = False
        try:
            async with aclosing(host.runner.follow(run)) as batches:
                async for batch in batches:
                    for _, _, event in batch:
                        stopped = isinstance(event, Ending | RunWaiting)
                        yield event
                        if stopped:
                            return
        finally:
            if not stopped:
                with anyio.CancelScope(shield=True):
                    await host.runner.release(run)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


AnyNode = MessageNode[Any, Any]


def reply_of(last: Event | None) -> Reply:
    """The answer in the event on which a run stopped, or the error that stands for it."""
    match last:
        case RunCompleted(reply=reply):
            return reply
        case RunWaiting(run_id=run_id, interrupts=interrupts):
            raise AnswerNeeded(run_id, interrupts)
        case RunFailed(error=error):
            raise RunError(error.message, error.code)
        case RunCancelled():
            raise RunError("The run was cancelled.", "cancelled")
        case _:
            raise RunError("The run's events stopped before its ending.")
