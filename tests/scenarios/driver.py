"""A protocol's official client, reduced to what its user sees. The scenario suite runs the same cases on each.

To add a protocol, add one module to `drivers/` with a subclass of `Driver` and a table of its variants:

    DRIVERS = {"a2a-jsonrpc": partial(A2a, binding="JSONRPC"), "a2a-rest": partial(A2a, binding="HTTP+JSON")}

Each value is called with the running `Daemon`, which serves every protocol. Each key names tests, so that
`pytest tests/scenarios -k a2a-rest` runs one variant. A driver lives for many tests, and implements `connect`, `send`
and `answer`. It reports what the client was told, and asserts nothing about the scenario.

`drivers/rest.py` is an example of a protocol that ends its call with a question and resumes in another. One that asks
inside an open call, as in `drivers/acp.py`, sets `holds_questions` and keeps an `OpenCall` for each session.
"""

import asyncio
import importlib
import pkgutil
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

from tests.scenarios import drivers


@dataclass(frozen=True)
class Approval:
    tool: str
    arguments: dict
    id: str | None = None
    """None if the protocol does not show it. One that is passed to `Driver.answer` always has it."""


@dataclass(frozen=True)
class Outcome:
    """How a turn stopped. A refused request, such as one for an unknown agent, is `failed` too."""

    status: Literal["completed", "waiting", "failed", "cancelled"]
    session: str | None = None
    """The id or the alias. It may be missing unless the turn completed or waits."""
    text: str = ""
    """The node's own answer, without reasoning, tool calls or what a team's members said on the way."""
    approvals: tuple[Approval, ...] = ()
    error: str = ""
    files: tuple[bytes | str, ...] = ()
    """The data or the URL of each file that came as a part of its own, and not as a link in the text."""


class Driver(ABC):
    holds_questions = False
    """The protocol asks inside a call that stays open. Such a driver implements `rest_of_turn`."""
    names_nodes = True
    """The client says which node it wants, and so can ask for one that does not exist."""

    def __init__(self, daemon):
        self.daemon = daemon

    @abstractmethod
    def connect(self):
        """An async context manager that holds the client. It must end quietly with calls open or the daemon dead."""

    @abstractmethod
    async def send(self, node, prompt, session=None) -> Outcome:
        """Run a turn until it ends or waits.

        `session` is an id or an alias, perhaps a new one, or one that other protocols have used. Without it, the turn
        gets a new session. A client that usually resends the history resends what it has seen itself.
        """

    @abstractmethod
    async def answer(self, node, session, approval, *, approved) -> Outcome:
        """Answer in the protocol's own way, and follow the turn until it ends or waits again.

        This driver may never have seen the approval: it may come from another protocol, or from before a restart.
        """

    async def send_and_cancel(self, node, prompt, session, under_way) -> Outcome:
        """Start a turn, `await under_way()`, and stop it. This hangs up; override it if the protocol can cancel."""
        turn = asyncio.create_task(self.send(node, prompt, session))
        try:
            await under_way()
        finally:
            turn.cancel()
            await asyncio.wait([turn])
        return Outcome("cancelled", session) if turn.cancelled() else turn.result()

    async def rest_of_turn(self, session) -> Outcome:
        """How the call that was left open in this session ends, now that another client has answered its question."""
        raise NotImplementedError


class OpenCall:
    """A call that can be asked a question before it returns.

    The client's callback does `approved = await call.ask(approval)`. The driver's `send` is `await call.outcome()`,
    its `answer` is `await call.answer(approved)`, and its `rest_of_turn` is `await call.task`.
    """

    def __init__(self, session, coroutine):
        self.session = session
        self.task = asyncio.create_task(coroutine)  # which gives an Outcome
        self._questions = asyncio.Queue()
        self._reply = None

    async def ask(self, approval):
        reply = asyncio.get_running_loop().create_future()
        self._questions.put_nowait((approval, reply))
        return await reply

    async def outcome(self):
        """The call's next question, or its ending."""
        asked = asyncio.create_task(self._questions.get())
        try:
            await asyncio.wait([asked, self.task], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            self.task.cancel()
            raise
        finally:
            asked.cancel()
        if self.task.done():
            return self.task.result()
        approval, self._reply = asked.result()
        return Outcome("waiting", self.session, approvals=(approval,))

    async def answer(self, approved):
        self._reply.set_result(approved)
        return await self.outcome()


def discover():
    """The variants of every module in `drivers/`, by name."""
    modules = [importlib.import_module(f"{drivers.__name__}.{m.name}") for m in pkgutil.iter_modules(drivers.__path__)]
    return {name: create for module in modules for name, create in module.DRIVERS.items()}
