"""The loop of `agentpool chat`."""

from __future__ import annotations

import re
import signal
from pathlib import Path

from agentpool.errors import AgentPoolError, NotFound
from agentpool.events import RunWaiting
from agentpool.nodes.node import AnyNode
from agentpool.nodes.registries import VisibleNodes
from agentpool.pool import AgentPool
from agentpool.records import Run
from agentpool_server.cli import console, process
from agentpool_server.cli.prompts import LineReader
from agentpool_server.cli.terminal import TerminalClient

HELP = """\
/agent NAME  go on with another agent or team; without a name, list them
/new         start a new session
/help        show this
/quit        leave, as Ctrl-D does
Ctrl-C cancels the turn."""


class ChatLoop:
    def __init__(self, pool: AgentPool, config: Path, db: str | None, node: str | None) -> None:
        self._pool = pool
        self._keyboard = LineReader()
        self._terminal = TerminalClient(pool, config, db, keyboard=self._keyboard, streams=True)
        self._named = node
        self._node = ""
        self._session: str | None = None
        self._session_id: str | None = None
        self._all_answered = True

    @property
    def _nodes(self) -> VisibleNodes[AnyNode]:
        return self._pool.nodes_for(self._terminal.caller)

    async def hold(self, session: str | None) -> bool:
        """Talk until the user leaves. Return False if the input was a script and one of its lines came to nothing."""
        try:
            await self._open(session)
            while (line := await self._read()) not in ("/quit", "/exit"):
                await self._take(line)
        except EOFError:
            pass
        return self._all_answered or self._keyboard.is_terminal

    async def _open(self, name: str | None) -> None:
        self._session = name
        await self._terminal.enter_workspace_of(name)
        self._node = (self._nodes.default if self._named is None else self._nodes[self._named]).name
        try:
            session = await self._pool.service.sessions.get(self._terminal.caller, name) if name else None
        except NotFound:
            session = None
        if session and session.node and session.node in self._nodes and self._named is None:
            self._node = session.node
        console.note(f"Talking to {self._node}. /help lists the commands.")
        if session:
            self._enter(session.id)
            for run in await self._pool.service.runs.unfinished(self._terminal.caller, session.id):
                if run.status == "waiting":
                    await self._follow(run)

    async def _read(self) -> str:
        if not self._keyboard.is_terminal:
            return await self._keyboard.ask("")
        with process.on_signal(signal.SIGINT, lambda: console.note("\nTo leave, type /quit or Ctrl-D.\n> ", end="")):
            return await self._keyboard.ask("> ")

    async def _take(self, line: str) -> None:
        try:
            match line.split():
                case []:
                    pass
                case ["/help"]:
                    console.note(HELP)
                case ["/new"]:
                    self._session = None
                    console.note("The next message starts a new session.")
                case ["/agent"]:
                    console.note(f"Talking to {self._node}. Available: {', '.join(self._nodes)}.")
                case ["/agent", name]:
                    self._node = self._nodes[name].name
                    console.note(f"Talking to {name}.")
                case [word, *_] if re.fullmatch(r"/[a-z]+", word):
                    raise NotFound(f"{line!r} is not a command. /help lists them.")
                case _:
                    run = await self._terminal.submit(self._node, line, self._session)
                    self._enter(run.session_id)
                    await self._follow(run)
        except AgentPoolError as error:
            self._all_answered = False
            console.note(f"Error: {error}")

    async def _follow(self, run: Run) -> None:
        stop = await self._terminal.follow(run)
        self._all_answered &= self._terminal.report(stop)
        if isinstance(stop, RunWaiting):  # the input ended at the question
            raise EOFError

    def _enter(self, session_id: str) -> None:
        if session_id != self._session_id:
            console.note(f"To continue this chat later, add --session {session_id}")
        self._session = self._session_id = session_id
