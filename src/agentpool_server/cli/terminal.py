"""The terminal as a client of the pool: it renders runs, prompts for answers, and runs the chat loop."""

from __future__ import annotations

import asyncio
import json
import logging
import re
import shlex
import signal
import sys
from collections.abc import Callable, Generator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import replace
from io import FileIO
from pathlib import Path
from typing import Any, cast

from agentpool.errors import AgentPoolError, Conflict, InvalidRequest, NotFound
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
from agentpool.interrupts import Answer, Interrupt
from agentpool.messages import Message, as_text
from agentpool.nodes.host import VisibleNodes
from agentpool.nodes.node import AnyNode
from agentpool.pool import AgentPool
from agentpool.records import Cursor, Run
from agentpool.requests import RunRequest
from agentpool.service import Runner
from agentpool.store import sessions
from agentpool_server.cli import console, process
from agentpool_server.shared.consumers import RunFollower
from agentpool_server.shared.jsonrpc import in_daemon_thread
from agentpool_server.shared.sessions import find_session, node_for
from agentpool_server.shared.text_approvals import (
    GO_ON,
    PlainTextNarrator,
    are_for_others,
    describe_interrupt,
    read_reply,
    who_is_asked,
)

RunStop = Ending | RunWaiting
_MAX_TOOL_TEXT = 200
"""The most characters shown of a tool's arguments or result."""

_STEER = re.compile(r"/steer\s+(\S.*)")
_APPROVAL_PROMPT = "Allow it? [y]es, [a]lways in this session, [n]o, [e]dit the arguments: "
_INCOMPLETE_ANSWERS = {
    "max_tokens": "The answer was cut off at the model's token limit.",
    "refusal": "The model refused to answer.",
}
_CHAT_HELP = """\
/agent NAME  go on with another agent or team; without a name, list them
/new         start a new session
/steer TEXT  while the agent works, send it a message without waiting for its answer
/help        show this
/quit        leave, as Ctrl-D does
Ctrl-C cancels the turn."""


class TerminalClient:
    """Submits runs, shows them in the terminal, and asks the user for their approvals and answers.

    Without a `keyboard`, a run that needs an answer is left waiting. `config` and `db` are the command's arguments,
    repeated in the commands that it suggests. With `steers`, a `/steer` line that is typed during a run goes to it.
    """

    def __init__(
        self,
        pool: AgentPool,
        config: Path,
        db: str | None,
        *,
        keyboard: LineReader | None,
        streams: bool,
        steers: bool = False,
    ) -> None:
        self.caller = pool.service.local_caller
        self._runner = pool.service.runs
        self._database = pool.get_context().storage
        self._keyboard = keyboard
        self._streams = streams
        self._steers = steers
        self.cursor = Cursor("", 0)
        """The last event that `follow` has reached."""
        self._pool_arguments = [str(config), *(["--db", db] if db else [])]
        logging.getLogger("agentpool.runs.execution").setLevel(logging.ERROR)  # `report` prints a run's failure

    async def enter_workspace_of(self, record_id: str | None) -> None:
        """Switch to the workspace of the session or approval with this id, if there is one."""
        if record_id and (workspace := await self._database.read(sessions.workspace_of, record_id)) is not None:
            self.caller = replace(self.caller, workspace=workspace)

    async def submit(self, node: str, prompt: str, session: str | None) -> Run:
        messages = (Message.user(prompt),)
        request = RunRequest(node=node, messages=messages, caller=self.caller, session=session, origin="cli")
        return await self._runner.submit(request)

    async def follow(self, run: Run, after: Cursor | None = None) -> RunStop:
        """Show a run until it ends, or waits for an answer that cannot be given here. Ctrl-C cancels the run.

        A run that is already waiting starts at its question, unless `after` is given.
        """
        renderer = EventRenderer(run.session_id, streams=self._streams)
        self.cursor = after or Cursor(run.id, 0)

        def show(event: Event, at: Cursor) -> None:
            self.cursor = at
            renderer.show(event)

        async def next_stop() -> RunStop:
            following = asyncio.create_task(RunFollower(self._runner, run, show, after=self.cursor).follow())
            try:
                await self._steer_from_keyboard(run, following)
                return await following
            finally:
                following.cancel()
                await asyncio.wait([following])
                renderer.end_line()

        with self._cancelling_on_ctrl_c(run):
            if run.interrupts and after is None:
                stop, self.cursor = RunWaiting(run.session_id, run.id, run.interrupts, run.usage), run.cursor
            else:
                stop = await next_stop()
            while isinstance(stop, RunWaiting) and await self._get_answer(run, stop):
                stop = await next_stop()
        return stop

    def report(self, stop: RunStop, *, with_answer: bool = True) -> bool:
        """Print the outcome, and return whether the run gave a complete answer."""
        match stop:
            case RunCompleted(reply=reply):
                if with_answer and not self._streams:
                    console.print_result(reply.text)
                for file in reply.files:
                    console.print_note(f"[file] {file.url or file.name}")
                if reply.stop_reason not in _INCOMPLETE_ANSWERS:
                    return True
                console.print_note(f"Error: {_INCOMPLETE_ANSWERS[reply.stop_reason]}")
            case RunFailed():
                console.print_note(f"Error: {stop.error.message}")
            case RunCancelled():
                console.print_note("The run was cancelled.")
            case RunWaiting():
                for interrupt in stop.interrupts:
                    self._explain_wait(interrupt)
        return False

    def _explain_wait(self, interrupt: Interrupt) -> None:
        console.print_note(f"Waiting: {describe_interrupt(interrupt)}")
        if not interrupt.is_for(self.caller):
            console.print_note(who_is_asked([interrupt]))
            return
        if self._database.location is None:
            console.print_note("The database is in memory, so this cannot be answered later.")
            return
        if interrupt.takes_reply:
            commands = [["chat", *self._pool_arguments, "--session", interrupt.session_id]]
        else:
            commands = [["approvals", verb, *self._pool_arguments, interrupt.id] for verb in ("approve", "reject")]
        for command in commands:
            console.print_note(f"  agentpool {shlex.join(command)}")

    async def _steer_from_keyboard(self, run: Run, following: asyncio.Task[RunStop]) -> None:
        """Send the run each `/steer` line until it stops. Any other line, and those after it, are left for later."""
        while self._steers and self._keyboard:
            line = self._keyboard.peek()
            await asyncio.wait([following, line], return_when=asyncio.FIRST_COMPLETED)
            if following.done() or not (typed := _STEER.fullmatch(line.result().strip())):
                return
            try:
                await self._runner.steer(self.caller, run.id, Message.user(typed[1]))
            except Conflict:  # the run has just ended, so the line is the next message
                return
            except AgentPoolError as error:
                console.print_note(f"Error: {error}")
            await self._keyboard.ask("")

    async def _get_answer(self, run: Run, wait: RunWaiting) -> bool:
        """Ask about the user's first interrupt until they or another client answer. False if stdin cannot answer."""
        interrupt = next((interrupt for interrupt in wait.interrupts if interrupt.is_for(self.caller)), None)
        if interrupt is None or self._keyboard is None:
            return False
        if (await self._runner.interrupt(self.caller, interrupt.id)).status != "open":
            return True
        next_event = _watch_for_event(self._runner, run, self.cursor)
        asking = asyncio.create_task(_ask_user(self._keyboard, interrupt))
        try:
            await asyncio.wait([asking, next_event], return_when=asyncio.FIRST_COMPLETED)
        finally:
            asking.cancel()
            next_event.cancel()
            await asyncio.gather(asking, next_event, return_exceptions=True)
        if asking.cancelled():
            self._keyboard.discard_typed()
            return True
        try:
            await self._runner.answer(self.caller, {interrupt.id: asking.result()})
        except EOFError:
            return False
        except (Conflict, NotFound) as error:  # another client answered first
            console.print_note(str(error))
        except InvalidRequest as error:  # the edited arguments do not fit the tool
            console.print_note(str(error))
            return await self._get_answer(run, wait)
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
            elif following:  # a second Ctrl-C stops waiting for the run
                following.cancel()

        with process.on_signal(signal.SIGINT, on_ctrl_c):
            yield


class ChatLoop:
    """The read-and-answer loop of `agentpool chat`."""

    def __init__(self, pool: AgentPool, config: Path, db: str | None, node: str | None) -> None:
        self._service = pool.service
        self._keyboard = LineReader()
        self._terminal = TerminalClient(pool, config, db, keyboard=self._keyboard, streams=True, steers=True)
        self._requested_node = node
        self._node = ""
        self._session: str | None = None
        self._session_id: str | None = None
        self._all_answered = True
        self._waiting: dict[asyncio.Task[None], tuple[Run, Cursor]] = {}
        """The runs that wait for someone else, each by a task that ends at its next event."""

    @property
    def _nodes(self) -> VisibleNodes[AnyNode]:
        return self._service.nodes_for(self._terminal.caller)

    async def run(self, session: str | None) -> bool:
        """Chat until the user quits. Returns False if stdin is a script and any of its lines got no answer."""
        try:
            await self._open_session(session)
            while (line := await self._read_input()) not in ("/quit", "/exit"):
                await self._handle_line(line)
        except EOFError:
            pass
        finally:
            for watcher in self._waiting:
                watcher.cancel()
            await asyncio.gather(*self._waiting, return_exceptions=True)
        return (self._all_answered and not self._waiting) or self._keyboard.is_terminal

    async def _open_session(self, name: str | None) -> None:
        self._session = name
        await self._terminal.enter_workspace_of(name)
        session, requested = await find_session(self._service, self._terminal.caller, name), self._requested_node
        self._node = node_for(session, self._nodes) if requested is None else self._nodes[requested].name
        console.print_note(f"Talking to {self._node}. /help lists the commands.")
        if session:
            self._switch_session(session.id)
            for run in await self._service.runs.unfinished(self._terminal.caller, session.id):
                if run.status == "waiting":
                    await self._follow(run)

    async def _read_input(self) -> str:
        """The next line. Until it comes, each run that someone else answers is shown as it goes on."""
        while self._waiting:
            reading = asyncio.create_task(self._read_line())
            done, _ = await asyncio.wait([reading, *self._waiting], return_when=asyncio.FIRST_COMPLETED)
            if reading in done:
                return reading.result()
            reading.cancel()
            await asyncio.wait([reading])
            await self._follow(*self._waiting.pop(next(watcher for watcher in self._waiting if watcher in done)))
        return await self._read_line()

    async def _read_line(self) -> str:
        if not self._keyboard.is_terminal:
            return await self._keyboard.ask("")
        hint = "\nTo leave, type /quit or Ctrl-D.\n> "
        with process.on_signal(signal.SIGINT, lambda: console.print_note(hint, end="")):
            return await self._keyboard.ask("> ")

    async def _handle_line(self, line: str) -> None:
        try:
            match line.split():
                case []:
                    pass
                case ["/help"]:
                    console.print_note(_CHAT_HELP)
                case ["/new"]:
                    self._session = None
                    console.print_note("The next message starts a new session.")
                case ["/agent"]:
                    console.print_note(f"Talking to {self._node}. Available: {', '.join(self._nodes)}.")
                case ["/agent", name]:
                    self._node = self._nodes[name].name
                    console.print_note(f"Talking to {name}.")
                case ["/steer"]:
                    raise InvalidRequest("Put the message after /steer.")
                case [word, *_] if re.fullmatch(r"/[a-z]+", word) and word != "/steer":
                    raise NotFound(f"{line!r} is not a command. /help lists them.")
                case _:
                    text = typed[1] if (typed := _STEER.fullmatch(line)) else line  # no run is under way
                    run = await self._terminal.submit(self._node, text, self._session)
                    self._switch_session(run.session_id)
                    await self._follow(run)
        except AgentPoolError as error:
            self._all_answered = False
            console.print_note(f"Error: {error}")

    async def _follow(self, run: Run, after: Cursor | None = None) -> None:
        stop = await self._terminal.follow(run, after)
        is_answered = self._terminal.report(stop)
        if isinstance(stop, RunWaiting) and are_for_others(stop.interrupts, self._terminal.caller):
            console.print_note(GO_ON)
            cursor = self._terminal.cursor
            self._waiting[_watch_for_event(self._service.runs, run, cursor)] = run, cursor
            return
        self._all_answered &= is_answered
        if isinstance(stop, RunWaiting):  # stdin ended while a question was open
            raise EOFError

    def _switch_session(self, session_id: str) -> None:
        if session_id != self._session_id:
            console.print_note(f"To continue this chat later, add --session {session_id}")
        self._session = self._session_id = session_id


class EventRenderer:
    """Prints a run's progress to stderr and, if `streams` is set, its answer to stdout as it arrives."""

    def __init__(self, session_id: str, *, streams: bool) -> None:
        self._session_id = session_id
        self._streams = streams
        self._narrator = PlainTextNarrator(session_id)
        self._block: str | None = None
        self._open_line: Callable[[], None] | None = None

    def show(self, event: Event) -> None:
        if narration := self._narrator.narrate(event):
            text = narration if self._block == "members" else narration.lstrip("\n")
            self._write(console.print_note, "members", text)
        if event.session_id != self._session_id:
            return
        match event:
            case TextDelta() if self._streams:
                self._write(console.print_result, f"text {event.message_id}", event.text)
            case ReasoningDelta():
                self._write(console.print_note, f"reasoning {event.message_id}", event.text, label="[thinking] ")
            case MessageRetracted() if self._streams:
                self._write_line("[that answer was withdrawn]")
            case ToolCallStarted():
                arguments = console.truncate(json.dumps(event.arguments, ensure_ascii=False), _MAX_TOOL_TEXT)
                self._write_line(f"[{event.name}] {arguments}")
            case ToolCallFinished(result=result):
                content = console.truncate(as_text(result.content), _MAX_TOOL_TEXT)
                self._write_line(f"[{result.name}] {result.outcome}: {content}")
            case InterruptClosed(interrupt=closed):
                self._write_line(f"[{closed.tool or closed.kind}] {closed.status}")
            case _:
                pass

    def end_line(self) -> None:
        if self._open_line:
            self._open_line()
        self._block = self._open_line = None

    def _write_line(self, text: str) -> None:
        self.end_line()
        console.print_note(text)

    def _write(self, write: Callable[..., None], block: str, text: str, label: str = "") -> None:
        if block != self._block:
            self.end_line()
            text = label + text
        write(text, end="")
        self._block, self._open_line = block, None if text.endswith("\n") else write


class LineReader:
    """Reads lines from stdin. A read can be cancelled without losing its line."""

    def __init__(self) -> None:
        self.is_terminal = sys.stdin.isatty()
        self._pending: asyncio.Future[str] | None = None

    async def ask(self, prompt: str) -> str:
        """Return the next line, stripped. If this is cancelled, the line goes to the next call.

        Raises:
            EOFError: The input has ended.
        """
        console.print_note(prompt, end="")
        line = ""
        try:
            line = await asyncio.shield(self.peek())
        finally:
            if prompt and not (self.is_terminal and line):  # the terminal echoed no newline
                console.print_note()
        self._pending = None
        if not line:
            raise EOFError
        return line.strip()

    def peek(self) -> asyncio.Future[str]:
        """The next line as it was typed, which `ask` will still return. Do not cancel it."""
        if self._pending is None:
            self._pending = in_daemon_thread(_read_line)
        return self._pending

    def discard_typed(self) -> None:
        """Discard type-ahead, so that it cannot answer a question that the user has not seen."""
        if not self.is_terminal:
            return
        if self._pending and self._pending.done():
            self._pending = None
        if sys.platform != "win32":
            import termios

            termios.tcflush(sys.stdin, termios.TCIFLUSH)


def parse_arguments(text: str) -> dict[str, Any]:
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise InvalidRequest('The arguments must be a JSON object, such as {"order_id": 7}.')
    return cast("dict[str, Any]", arguments)


def _read_line() -> str:
    try:
        # Unbuffered: Python aborts at exit if a thread still holds the lock of `sys.stdin`.
        line = FileIO(sys.stdin.fileno(), closefd=False).readline()
    except OSError:  # the terminal is gone
        line = b""
    return line.decode(sys.stdin.encoding, "replace")


async def _ask_user(keyboard: LineReader, interrupt: Interrupt) -> Answer:
    """Prompt until the user gives a valid answer. Raises `EOFError` if stdin ends first."""
    keyboard.discard_typed()
    console.print_note(describe_interrupt(interrupt))
    if interrupt.takes_reply:
        return read_reply(interrupt, await keyboard.ask("Your answer, or nothing to dismiss it: "))
    while True:
        match (await keyboard.ask(_APPROVAL_PROMPT)).lower():
            case "y" | "yes" | "approve":
                return Answer(approved=True)
            case "a" | "always":
                return Answer(approved=True, for_session=True)
            case "n" | "no" | "reject":
                return Answer(approved=False, note=await _ask_reason(keyboard))
            case "e" | "edit":
                try:
                    return Answer(approved=True, arguments=parse_arguments(await keyboard.ask("Arguments, as JSON: ")))
                except InvalidRequest as error:
                    console.print_note(str(error))
            case _:
                console.print_note("Answer y, a, n or e.")


async def _ask_reason(keyboard: LineReader) -> str | None:
    try:
        return await keyboard.ask("Reason, for the model (optional): ") or None
    except EOFError:  # the rejection still applies
        return None


def _watch_for_event(runner: Runner, run: Run, after: Cursor) -> asyncio.Task[None]:
    """A task that ends at the run's next event."""

    async def watch() -> None:
        async with aclosing(runner.follow(run, after)) as batches:
            await anext(batches, None)

    return asyncio.create_task(watch())
