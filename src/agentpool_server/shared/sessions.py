"""Steps on a session and its runs that several protocols take, so that all take them the same way."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress

from agentpool.errors import Conflict, NotFound
from agentpool.interrupts import Interrupt
from agentpool.messages import Message
from agentpool.records import Run, Session
from agentpool.requests import Caller
from agentpool.service import AnyNode, PoolService, Runner, VisibleNodes
from agentpool_server.shared.consumers import RunFollower


async def find_session(service: PoolService, caller: Caller, name: str | None) -> Session | None:
    """The session with this id or alias. None if there is no name, or the caller has no such session."""
    with suppress(NotFound):
        return await service.sessions.get(caller, name) if name else None
    return None


def node_for(session: Session | None, nodes: VisibleNodes[AnyNode]) -> str:
    """The node that answers if a client names none: the session's own, if it is still available, or the default."""
    return session.node if session and session.node and session.node in nodes else nodes.default.name


async def interrupt_in(runner: Runner, caller: Caller, session_id: str | None, interrupt_id: str) -> Interrupt:
    """An interrupt that a client answers. If its request has a session, another session's raises `NotFound`."""
    interrupt = await runner.interrupt(caller, interrupt_id)
    if session_id not in (None, interrupt.session_id):
        raise NotFound(f"There is no approval {interrupt_id!r} in this conversation.")
    return interrupt


async def interrupts_to_answer(runner: Runner, caller: Caller, session_id: str | None = None) -> list[Interrupt]:
    """The open interrupts that the caller may answer, in one session or in all of the caller's."""
    unfinished = await runner.unfinished(caller, session_id)
    return [interrupt for run in unfinished for interrupt in run.interrupts if interrupt.is_for(caller)]


async def steer_first(runner: Runner, caller: Caller, runs: Iterable[Run], message: Message) -> Run | None:
    """Send a steering message to the first of these runs that takes it, and return that run."""
    for run in runs:
        with suppress(Conflict):  # it has just ended, or carries out a command
            return await runner.steer(caller, run.id, message)
    return None


async def cancel_all(runner: Runner, caller: Caller, runs: Sequence[Run]) -> list[Run]:
    """Cancel a session's runs, given in their order. The last goes first, or each would start the next in the queue."""
    return [await runner.cancel(caller, run.id) for run in reversed(runs)]


async def wait_until_stopped(runner: Runner, caller: Caller, run: Run, *, through_waits: bool = False) -> Run:
    """The run, once it has ended or, unless `through_waits` is set, waits for an answer.

    Raises:
        NotFound: The run was deleted with its session.
        Unavailable: This server is stopping.
    """
    # A loop, since someone else may answer a wait before the run is read again.
    while not run.ending and (through_waits or run.status != "waiting"):
        await RunFollower(runner, run, after=run.cursor, through_waits=through_waits, owns=False).follow()
        run = await runner.get(caller, run.id)
    return run
