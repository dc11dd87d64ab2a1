"""Users' hooks into runs: middleware, which can change a turn, and listeners, which only observe it."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self, get_args

from agentpool.errors import InvalidRequest, RunError
from agentpool.messages import Reply, ToolResult, Usage
from agentpool.nodes.plan import accepts_arguments
from agentpool.requests import Caller

logger = logging.getLogger(__name__)

HOOKS = ("before", "after", "on_error")


class Refused(RunError):
    """Middleware raises this to fail the turn, with a reason that the caller sees."""

    def __init__(self, reason: str = "The message was refused.") -> None:
        super().__init__(reason, "refused")


Hook = Callable[[Any, Any], Any]
"""Takes a message or an error, and a `MiddlewareContext`."""


@dataclass(frozen=True, slots=True)
class Middleware:
    """One layer of hooks. Each is sync or async, and returns new content, a `ChatMessage`, or None for no change.

    Raises:
        InvalidRequest: There is no hook, or a hook cannot be called with a value and a context.
    """

    before: Hook | None = None
    after: Hook | None = None
    on_error: Hook | None = None

    def __post_init__(self) -> None:
        hooks = {name: hook for name in HOOKS if (hook := getattr(self, name)) is not None}
        if not hooks:
            raise InvalidRequest("Middleware needs at least one of before, after and on_error.")
        for name, hook in hooks.items():
            if not accepts_arguments(hook, 2):
                value = "error" if name == "on_error" else "message"
                raise InvalidRequest(f"The hook {name} must be a function of ({value}, context).")

    @classmethod
    def of(cls, source: object) -> Self:
        """Take the hooks from any object with attributes of those names."""
        if isinstance(source, type):
            raise InvalidRequest(f"Middleware must be an instance of {source.__name__}, not the class.")
        return cls(*(getattr(source, name, None) for name in HOOKS))


Topic = Literal["run_completed", "tool_executed", "tokens_used"]
Listener = Callable[[Any], Awaitable[object]]

MAX_BACKLOG = 10_000
CLOSE_TIMEOUT = 5


@dataclass(frozen=True, slots=True, kw_only=True)
class Notice:
    """What a listener is called with."""

    topic: ClassVar[Topic]
    node: str
    caller: Caller
    session_id: str
    """The run's root session, even if `node` is a member or subagent."""
    run_id: str


@dataclass(frozen=True, slots=True, kw_only=True)
class RunCompletedNotice(Notice):
    topic = "run_completed"
    reply: Reply


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolExecutedNotice(Notice):
    topic = "tool_executed"
    tool: str
    arguments: dict[str, Any]
    result: ToolResult


@dataclass(frozen=True, slots=True, kw_only=True)
class TokensUsedNotice(Notice):
    topic = "tokens_used"
    usage: Usage


class Listeners:
    """A pool's listeners. They run in tasks of their own, so they can neither slow down nor fail a run."""

    def __init__(self) -> None:
        self._queues: dict[Topic, list[_ListenerQueue]] = {}

    def __contains__(self, topic: Topic) -> bool:
        return topic in self._queues

    def add(self, topic: Topic, listener: Listener) -> None:
        """`listener` must raise only `RunError`."""
        if topic not in get_args(Topic):
            raise InvalidRequest(f"A listener's topic is one of {', '.join(get_args(Topic))}, not {topic!r}.")
        self._queues.setdefault(topic, []).append(_ListenerQueue(topic, listener))

    def publish(self, notice: Notice) -> None:
        for queue in self._queues.get(notice.topic, ()):
            queue.put(notice)

    async def aclose(self) -> None:
        """Wait a short time for the remaining notices to be delivered, and then cancel the listeners."""
        if tasks := [queue.task for queues in self._queues.values() for queue in queues if queue.task]:
            _, unfinished = await asyncio.wait(tasks, timeout=CLOSE_TIMEOUT)
            for task in unfinished:
                logger.warning("A listener for %s was stopped before it had heard everything", task.get_name())
                task.cancel()
            await asyncio.gather(*unfinished, return_exceptions=True)


class _ListenerQueue:
    """Delivers notices to one listener in order, one at a time."""

    def __init__(self, topic: Topic, listener: Listener) -> None:
        self.task: asyncio.Task[None] | None = None
        self._topic = topic
        self._listener = listener
        self._backlog: deque[Notice] = deque()

    def put(self, notice: Notice) -> None:
        if len(self._backlog) >= MAX_BACKLOG:
            logger.warning("A listener for %s is too far behind to hear of %s", self._topic, notice.run_id)
            return
        self._backlog.append(notice)
        if self.task is None or self.task.done():
            self.task = asyncio.create_task(self._deliver(), name=self._topic)

    async def _deliver(self) -> None:
        while self._backlog:
            try:
                await self._listener(self._backlog.popleft())
            except RunError as error:
                logger.warning("A listener for %s failed: %s", self._topic, error)
