"""A session while an editor has it open.

What an editor's user chooses for a session, and is told about it: node, model, commands and usage.
"""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

from acp import schema

from agentpool.errors import InvalidRequest, NotFound
from agentpool.manifest import McpServerConfig
from agentpool.messages import Message
from agentpool.records import Run, Session
from agentpool.requests import Caller, RunOptions, RunRequest
from agentpool.service import Agent, McpServers, PoolService
from agentpool_server.protocols.acp.converter import AcpConverter, SessionUpdateWriter
from agentpool_server.protocols.acp.editor import Update
from agentpool_server.protocols.acp.turn import AcpTurn, AcpTurnContext, EditorEnvironment

OWN_MODEL = "(default)"

_NOTE = "acp"

Option = schema.SessionConfigOptionSelect | schema.SessionConfigOptionBoolean


@dataclass(frozen=True, slots=True)
class AcpSessionSettings:
    service: PoolService
    caller: Caller
    node: str
    model: str | None
    """A model variant in place of the agent's own model."""

    @classmethod
    async def of(cls, service: PoolService, caller: Caller, session: Session) -> Self:
        """What was last chosen, as far as the manifest still has it."""
        nodes = service.nodes_for(caller)
        node = session.node if session.node and session.node in nodes else nodes.default.name
        models = _models_for(service, caller, node)
        notes = await service.notes.find(caller, _NOTE, key="model", session_id=session.id) if models else ()
        model = next((note.value for note in notes if note.value in models), None)
        return cls(service, caller, node, model)

    def state(self) -> dict[str, Any]:
        """The fields of a response that opens a session."""
        modes = [schema.SessionMode(id=n.value, name=n.name, description=n.description) for n in self._nodes()]
        state = schema.SessionModeState(current_mode_id=self.node, available_modes=modes)
        return {"modes": state, "config_options": self.options()}

    def options(self) -> list[Option]:
        select, choice = schema.SessionConfigOptionSelect, schema.SessionConfigSelectOption
        agent = select(id="agent", name="Agent", category="mode", current_value=self.node, options=self._nodes())
        if not (names := _models_for(self.service, self.caller, self.node)):
            return [agent]
        models = [choice(value=OWN_MODEL, name="The agent's own"), *(choice(value=name, name=name) for name in names)]
        chosen = self.model or OWN_MODEL
        return [agent, select(id="model", name="Model", category="model", current_value=chosen, options=models)]

    def updates(self) -> list[Update]:
        mode = schema.CurrentModeUpdate(current_mode_id=self.node)
        return [mode, schema.ConfigOptionUpdate(config_options=self.options())]

    async def choose(self, session_id: str, option: str, value: str) -> None:
        """Store a choice. Raises `InvalidRequest` unless it is on offer."""
        models = _models_for(self.service, self.caller, self.node)
        offered = {"agent": list(self.service.nodes_for(self.caller))} | (
            {"model": [OWN_MODEL, *models]} if models else {}
        )
        if option not in offered:
            raise InvalidRequest(f"There is no option {option!r}. Available: {', '.join(offered)}.")
        if value not in offered[option]:
            raise InvalidRequest(f"There is no {option} {value!r}. Available: {', '.join(offered[option])}.")
        if option == "agent":
            await self.service.sessions.update(self.caller, session_id, node=value)
        else:
            await self.service.notes.put(session_id, _NOTE, "model", None if value == OWN_MODEL else value)

    async def usage(self, session_id: str) -> list[Update]:
        """How full the model's context is, or nothing unless both its size and the tokens in it are known."""
        if not (size := await self._context_size()):
            return []
        history = await self.service.sessions.history(self.caller, session_id)
        answers = [message for message in history.messages if message.role == "assistant"]
        if not (answers and (last := answers[-1].usage) and last.total_tokens):
            return []
        used = last.output_tokens if answers[-1].summarizes else last.total_tokens
        spent = (await self.service.sessions.summary(self.caller, session_id)).usage.cost
        cost = None if spent is None else schema.Cost(amount=spent, currency="USD")
        return [schema.UsageUpdate(used=used, size=size, cost=cost)]

    async def _context_size(self) -> int | None:
        if not isinstance(node := self.service.nodes_for(self.caller).get(self.node), Agent):
            return None
        return await self.service.context_window(node, self.model)

    def _nodes(self) -> list[schema.SessionConfigSelectOption]:
        return [
            schema.SessionConfigSelectOption(value=n.name, name=n.display_name or n.name, description=n.description)
            for n in self.service.nodes_for(self.caller).values()
        ]


def commands_of(service: PoolService, caller: Caller) -> Update:
    hint = schema.AvailableCommandInput(schema.UnstructuredCommandInput(hint="more to say, if any"))
    commands = [
        schema.AvailableCommand(name=c.name, description=c.description, input=hint if c.takes_arguments else None)
        for c in service.runs.commands_for(caller)
    ]
    return schema.AvailableCommandsUpdate(available_commands=commands)


def _models_for(service: PoolService, caller: Caller, node: str) -> tuple[str, ...]:
    """A choice of model reaches neither a team's members nor an external agent."""
    return service.models_for(caller) if isinstance(service.nodes_for(caller).get(node), Agent) else ()


SETTLE = 0.05
"""Seconds between the response that names a session and its commands. Zed drops them if they come sooner."""


class AcpSession:
    """While it is entered, it holds the editor's MCP servers and shows the session's turns one after another."""

    def __init__(
        self, service: PoolService, caller: Caller, screen: SessionUpdateWriter, session_id: str, cwd: Path
    ) -> None:
        self.id = session_id
        self._service = service
        self._caller = caller
        self._screen = screen
        self._stage = AcpTurnContext(service.runs, caller, screen, EditorEnvironment(screen), self._show_usage)
        self._servers = McpServers(cwd)
        self._turns: dict[str, AcpTurn] = {}
        self._last: asyncio.Task[Any] | None = None
        self._greetings: set[asyncio.Task[None]] = set()
        self._settings: AcpSessionSettings | None = None
        self._title: str | None = None
        self._notice: str | None = None
        # First come, first served: prompts keep their order, and a cancellation finds every prompt sent before it.
        self._in_order = asyncio.Lock()

    async def __aenter__(self) -> Self:
        await self._servers.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        turns = list(self._turns.values())
        tasks: list[asyncio.Task[Any]] = [*self._greetings, *(turn.task for turn in turns)]
        try:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            for turn in reversed(turns):
                if turn.prompted:
                    await self._service.runs.release(turn.run)
        finally:
            await self._stage.workspace.close()
            await self._servers.__aexit__()

    def lend(self, servers: Sequence[McpServerConfig]) -> None:
        """Offer the tools of these servers to every run from now on."""
        self._stage.toolsets = [self._servers.toolset(servers, confirm="per_tool")] if servers else []

    def notify(self, text: str) -> None:
        """Tell the user once the session is open, and before its next turn. The text is not stored."""
        self._notice = text

    async def greet(self, *, replay: bool) -> AcpSessionSettings:
        """Show the history now. The commands and the runs under way follow once the calling task has ended."""
        async with self._in_order:
            known = set(self._turns)
            unfinished = await self._service.runs.unfinished(self._caller, self.id)
            self._settings = self._title = None
            if replay:
                await self._replay({run.id for run in unfinished})
            settings = await self._refresh(with_title=replay)
            if replay:
                await self._show_usage()
            if not self._turns:
                self._last = asyncio.current_task()
            for run in unfinished:
                if run.id not in known:
                    self._follow(run, prompted=False)
            self._greetings.add(greeting := asyncio.create_task(self._offer_commands(asyncio.current_task())))
            greeting.add_done_callback(self._greetings.discard)
            return settings

    async def choose(self, option: str, value: str) -> AcpSessionSettings:
        """It holds from the next prompt on."""
        async with self._in_order:
            await (await self._refresh()).choose(self.id, option, value)
            return await self._refresh()

    async def prompt(self, message: Message) -> AcpTurn:
        """Answer a question that was asked in words. Otherwise start a turn, or queue it behind those under way."""
        async with self._in_order:
            await self._show_notice()
            if message.text.strip() and not message.files:
                for turn in list(self._turns.values()):
                    if await turn.reply(message.text):
                        return turn
            return await self._start(message)

    async def cancel(self) -> None:
        async with self._in_order:
            for turn in reversed(list(self._turns.values())):  # the queued ones first, or they would start
                await turn.cancel()

    async def wind_up(self) -> None:
        """Cancel the editor's own turns, and see them end. Those of other clients go on unseen."""
        async with self._in_order:
            turns = list(self._turns.values())
            for turn in reversed(turns):
                if turn.prompted:
                    await turn.cancel()
                else:
                    turn.task.cancel()
        if turns:
            await asyncio.wait([turn.task for turn in turns])

    async def _replay(self, unfinished: set[str]) -> None:
        history = await self._service.sessions.history(self._caller, self.id)
        shared = self._screen.converter  # which a turn may be using
        converter = AcpConverter(shared.name, shared.folder) if self._turns else shared
        await self._screen.show(converter.replay(history, unfinished))

    async def _start(self, message: Message) -> AcpTurn:
        service, stage, caller = self._service, self._stage, self._caller
        known = set(self._turns)
        settings = await self._refresh()
        request = RunRequest(
            node=settings.node,
            messages=(message,),
            caller=caller,
            session=self.id,
            commands=True,
            options=RunOptions(model=settings.model),
            origin="acp",
        )
        run = await service.runs.submit(request, toolsets=stage.toolsets, workspace=stage.workspace)
        try:
            if run.node != settings.node:  # a command's own agent answers only that command
                await service.sessions.update(caller, self.id, node=settings.node)
            if self._title is None:
                await self._refresh()
            if run.status == "queued":  # another client's run may be ahead, and must not wait unseen
                line = await service.runs.unfinished(caller, self.id)
                for ahead in takewhile(lambda other: other.id != run.id, line):
                    if ahead.id not in known:
                        self._follow(ahead, prompted=False)
        except BaseException:
            await service.runs.release(run)
            raise
        return self._follow(run, prompted=True)

    async def _refresh(self, *, with_title: bool = True) -> AcpSessionSettings:
        """Read the settings and the title, which other clients change too, and show what is new."""
        session = await self._service.sessions.get(self._caller, self.id)
        shown, self._settings = self._settings, await AcpSessionSettings.of(self._service, self._caller, session)
        if shown not in (None, self._settings):
            await self._screen.show(self._settings.updates())
        if with_title and session.title != self._title:
            self._title = session.title
            await self._screen.show([schema.SessionInfoUpdate(title=session.title)])
        return self._settings

    async def _show_usage(self) -> None:
        if self._settings:
            with suppress(NotFound):  # the session was deleted
                await self._screen.show(await self._settings.usage(self.id))

    async def _offer_commands(self, after: asyncio.Task[Any] | None) -> None:
        if after:
            await asyncio.wait([after])
        await asyncio.sleep(SETTLE)
        await self._show_notice()
        await self._screen.show([commands_of(self._service, self._caller)])

    async def _show_notice(self) -> None:
        text, self._notice = self._notice, None
        if text:
            await self._screen.show([schema.AgentMessageChunk(content=schema.TextContentBlock(text=f"{text}\n\n"))])

    def _follow(self, run: Run, *, prompted: bool) -> AcpTurn:
        turn = self._turns[run.id] = AcpTurn(self._stage, run, prompted=prompted, after=self._last)
        turn.task.add_done_callback(lambda _: self._turns.pop(run.id))
        self._last = turn.task
        return turn
