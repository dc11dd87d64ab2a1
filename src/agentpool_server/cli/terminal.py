"""The terminal as a client of the pool: it shows a run, asks its questions, and says how it stopped.

A run's events as running text.
"""

from __future__ import annotations

import asyncio
import json
import logging
import shlex
import signal
from collections.abc import Callable, Generator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from agentpool.errors import Conflict, NotFound
from agentpool.events import (
    Ending,
    Event,
    InterruptClosed,
    MessageRetracted,
    ReasoningDelta,
    RunCancelled,
    RunCompleted,
    RunFailed,
    RunWaiting,
    TextDelta,
    ToolCallFinished,
    ToolCallStarted,
)
from agentpool.interrupts import Interrupt
from agentpool.messages import Message, as_text
from agentpool.pool import AgentPool
from agentpool.records import Cursor, Run
from agentpool.requests import RunRequest
from agentpool.store import workspaces
from agentpool_server.cli import console, process, prompts
from agentpool_server.cli.prompts import LineReader
from agentpool_server.shared.consumers import ConsumerShutdown, ProtocolEventConsumerMixin, RunFollower
from agentpool_server.shared.text_approvals import PlainTextNarrator, describe

BRIEF = 200
"""The most characters shown of a tool's arguments or result."""


class EventRenderer:
    """Writes progress to stderr and, if `streams`, the session's own text to stdout."""

    def __init__(self, session_id: str, *, streams: bool) -> None:
        self._session_id = session_id
        self._streams = streams
        self._narrator = PlainTextNarrator(session_id)
        self._passage: str | None = None
        self._unfinished: Callable[[], None] | None = None

    def show(self, event: Event) -> None:
        if told := self._narrator.tell(event):
            self._write(console.note, "members", told if self._passage == "members" else told.lstrip("\n"))
        if event.session_id != self._session_id:
            return
        match event:
            case TextDelta() if self._streams:
                self._write(console.say, f"text {event.message_id}", event.text)
            case ReasoningDelta():
                self._write(console.note, f"reasoning {event.message_id}", event.text, label="[thinking] ")
            case MessageRetracted() if self._streams:
                self._line("[that answer was withdrawn]")
            case ToolCallStarted():
                self._line(f"[{event.name}] {console.brief(json.dumps(event.arguments, ensure_ascii=False), BRIEF)}")
            case ToolCallFinished(result=result):
                self._line(f"[{result.name}] {result.outcome}: {console.brief(as_text(result.content), BRIEF)}")
            case InterruptClosed(interrupt=closed):
                self._line(f"[{closed.tool or closed.kind}] {closed.status}")
            case _:
                pass

    def end_line(self) -> None:
        if self._unfinished:
            self._unfinished()
        self._passage = self._unfinished = None

    def _line(self, text: str) -> None:
        self.end_line()
        console.note(text)

    def _write(self, write: Callable[..., None], passage: str, text: str, label: str = "") -> None:
        if passage != self._passage:
            self.end_line()
            text = label + text
        write(text, end="")
        self._passage, self._unfinished = passage, None if text.endswith("\n") else write


Stop = Ending | RunWaiting

_CUT_SHORT = {
    "max_tokens": "The answer was cut off at the model's token limit.",
    "refusal": "The model refused to answer.",
}


class TerminalClient:
    """Without a `keyboard`, a run that needs an answer is left waiting. `config` and `db` are as the user gave them."""

    def __init__(
        self, pool: AgentPool, config: Path, db: str | None, *, keyboard: LineReader | None, streams: bool
    ) -> None:
        self.caller = pool.get_context().local_caller
        self._runner = pool.service.runs
        self._database = pool.get_context().storage
        self._keyboard = keyboard
        self._streams = streams
        self._location = [str(config), *(["--db", db] if db else [])]
        self._is_durable = pool.get_context().storage.location is not None
        logging.getLogger("agentpool.runs.execution").setLevel(logging.ERROR)  # `report` says why a run failed

    async def enter_workspace_of(self, own_id: str | None) -> None:
        """Work in the workspace of the session or approval that has this id, if there is one."""
        if own_id and (workspace := await self._database.read(workspaces.holding, own_id)) is not None:
            self.caller = replace(self.caller, workspace=workspace)

    async def submit(self, node: str, prompt: str, session: str | None) -> Run:
        messages = (Message.user(prompt),)
        request = RunRequest(node=node, messages=messages, caller=self.caller, session=session, origin="cli")
        return await self._runner.submit(request)

    async def follow(self, run: Run, after: Cursor | None = None) -> Stop:
        """Show a run until it ends, or waits for an answer that cannot be had here. Ctrl-C cancels the run.

        A run that was stored as waiting goes on from its question, unless `after` says otherwise.
        """
        renderer = EventRenderer(run.session_id, streams=self._streams)
        cursor = after or Cursor(run.id, 0)

        def show(event: Event, at: Cursor) -> None:
            nonlocal cursor
            cursor = at
            renderer.show(event)

        async def next_stop() -> Stop:
            try:
                return await RunFollower(self._runner, run, show, after=cursor).follow()
            finally:
                renderer.end_line()

        with self._cancelling_on_ctrl_c(run):
            if run.interrupts and after is None:
                stop, cursor = RunWaiting(run.session_id, run.id, run.interrupts, run.usage), run.cursor
            else:
                stop = await next_stop()
            while isinstance(stop, RunWaiting) and await self._settle(run, stop.interrupts[0], cursor):
                stop = await next_stop()
        return stop

    def report(self, stop: Stop, *, with_answer: bool = True) -> bool:
        """Print what has not been shown yet, and return whether the run gave a whole answer."""
        match stop:
            case RunCompleted(reply=reply):
                if with_answer and not self._streams:
                    console.say(reply.text)
                if reply.stop_reason not in _CUT_SHORT:
                    return True
                console.note(f"Error: {_CUT_SHORT[reply.stop_reason]}")
            case RunFailed():
                console.note(f"Error: {stop.error.message}")
            case RunCancelled():
                console.note("The run was cancelled.")
            case RunWaiting():
                for interrupt in stop.interrupts:
                    self._explain_wait(interrupt)
        return False

    def _explain_wait(self, interrupt: Interrupt) -> None:
        console.note(f"Waiting: {describe(interrupt)}")
        if not self._is_durable:
            console.note("The database is in memory, so this cannot be answered later.")
            return
        if interrupt.kind == "question":
            console.note(f"  {shlex.join(['agentpool', 'chat', *self._location, '--session', interrupt.session_id])}")
            return
        for verb in ("approve", "reject"):
            console.note(f"  {shlex.join(['agentpool', 'approvals', verb, *self._location, interrupt.id])}")

    async def _settle(self, run: Run, interrupt: Interrupt, cursor: Cursor) -> bool:
        """Ask until there is an answer, from here or from another client. False if none can come from here."""
        if self._keyboard is None:
            return False
        if (await self._runner.interrupt(self.caller, interrupt.id)).status != "open":
            return True
        moved_on = await _NextEvent(self._runner).start_event_consumer(run.session_id, run=run, after=cursor)
        asking = asyncio.create_task(prompts.ask(self._keyboard, interrupt))
        try:
            await asyncio.wait([asking, moved_on], return_when=asyncio.FIRST_COMPLETED)
        finally:
            asking.cancel()
            moved_on.cancel()
            await asyncio.gather(asking, moved_on, return_exceptions=True)
        if asking.cancelled():
            self._keyboard.discard_typed()
            return True
        try:
            await self._runner.answer(self.caller, {interrupt.id: asking.result()})
        except EOFError:
            return False
        except (Conflict, NotFound) as error:  # another client was quicker
            console.note(str(error))
        return True

    @contextmanager
    def _cancelling_on_ctrl_c(self, run: Run) -> Generator[None]:
        following = asyncio.current_task()
        cancelling: asyncio.Task[None] | None = None

        async def cancel() -> None:
            with suppress(NotFound):
                await self._runner.cancel(self.caller, run.id)

        def on_ctrl_c() -> None:
            nonlocal cancelling
            if cancelling is None:
                cancelling = asyncio.create_task(cancel())
            elif following:  # the run does not stop, and the user insists
                following.cancel()

        with process.on_signal(signal.SIGINT, on_ctrl_c):
            yield


class _NextEvent(ProtocolEventConsumerMixin):
    """Its consumer ends as soon as anything happens."""

    async def _handle_event(self, session_id: str, event: Event, cursor: Cursor) -> None:
        raise ConsumerShutdown
