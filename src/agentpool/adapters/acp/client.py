"""All that one ACP agent has going in this process: its links, and the prompts that are open on them.

Approvals that a crashed server left open. The requests behind them ended with its programs.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass, replace

from agentpool.adapters.acp import connection
from agentpool.adapters.acp.connection import AcpConnection, AcpRemoteSession
from agentpool.adapters.acp.orphans import PROMPTED, lost_request
from agentpool.adapters.acp.prompt import AcpPrompt
from agentpool.adapters.acp.settings import AcpLaunchSettings
from agentpool.adapters.acp.tool_calls import prompt_of
from agentpool.adapters.turns import BackgroundTasks, UnseenMessages, fail_open_calls, later_events
from agentpool.errors import Failure, RunError, Unavailable
from agentpool.events import Event, RunWaiting
from agentpool.messages import ChatMessage
from agentpool.nodes.node import HostContext, Suspended, Turn
from agentpool.records import Run
from agentpool.store import interrupts


@dataclass(frozen=True, slots=True)
class _Waiting:
    """A prompt whose run waits for an approval."""

    prompt: AcpPrompt
    run: Run
    watchers: tuple[asyncio.Task[None], ...]


class AcpClient:
    def __init__(self, setup: AcpLaunchSettings, host: HostContext) -> None:
        self._setup = setup
        self._host = host
        self._links: list[AcpConnection] = []
        self._waiting: dict[str, _Waiting] = {}
        self._closing: dict[str, asyncio.Task[None]] = {}
        """Like `_waiting`, by the id of our session."""
        self._tasks = BackgroundTasks()

    async def answer(self, turn: Turn) -> ChatMessage[str]:
        """Raises `RunError` or `Suspended`."""
        prompt = None
        try:
            if turn.recall(PROMPTED):
                prompt = self._take_up(turn)
                await self._check_expiry(turn)
            else:
                prompt = await self._send(turn)
                turn.remember(PROMPTED, True)
            return await prompt.follow(turn)
        except Suspended:
            assert prompt is not None
            self._park(turn, prompt)
            prompt = None
            raise
        except RunError as error:
            turn.transcript.finish_message(status="failed")
            fail_open_calls(turn.transcript, f"The turn failed before this call gave a result: {error}")
            raise
        finally:
            if prompt:
                self._close(turn.session_id, prompt)

    async def aclose(self) -> None:
        failure = Failure("interrupted", f"{self._setup.name} was stopped when the server shut down.")
        for session_id, waiting in list(self._waiting.items()):
            self._drop(session_id)
            with contextlib.suppress(Unavailable):
                await self._host.runner.abandon(waiting.run, failure)
        if self._closing:  # a moment for the agent to hear of the cancellations
            await asyncio.wait(self._closing.values(), timeout=1)
        for link in self._links:
            link.stop("was stopped when the server shut down.", "interrupted")
        await asyncio.gather(*self._tasks, *(link.closed for link in self._links), return_exceptions=True)

    async def _send(self, turn: Turn) -> AcpPrompt:
        if turn.options.output_schema or turn.options.required_tools:
            raise RunError(f"{turn.node.name} answers in text only: ask for no schema and no tool.", "invalid_input")
        self._drop(turn.session_id)  # this turn has superseded it
        if closing := self._closing.get(turn.session_id):
            await asyncio.wait([closing])
        folder = await self._setup.folder_for(turn)
        session = await AcpRemoteSession.of(turn)
        if session and (session.cwd != str(folder.root) or UnseenMessages.of(turn, session.seen).afresh):
            session = None
        link = await self._link_for(session)
        try:
            await link.ready()
            lacking = connection.missing_servers(self._setup, link)
            if session and not await connection.reopen(self._setup, link, session):
                session = None
            missed = UnseenMessages.of(turn, session.seen if session else None)
            blocks = prompt_of(turn, missed, link.capabilities, None if session else lacking)
            if session:
                session = replace(session, seen=missed.mark)
            else:
                session_id = await connection.create(self._setup, link, folder.root)
                session = AcpRemoteSession(session_id, str(folder.root), missed.mark)
            link.sessions.pop(session.id, None)
            link.sessions[session.id] = session.seen
            await session.save(turn)
            return AcpPrompt(self._setup, link, session, folder, blocks)
        finally:
            link.release()

    async def _link_for(self, session: AcpRemoteSession | None) -> AcpConnection:
        """Hold the link that has the session open, or else an idle one, a new one or the least busy one."""
        while True:
            self._links = [link for link in self._links if not link.closed.done()]
            live = [link for link in self._links if not link.ended.done()]
            link = next((link for link in live if session and session.is_open_on(link)), None)
            if link is None:
                link = min(live, key=lambda link: link.users, default=None)
                if (link is None or link.users) and len(self._links) < self._setup.config.max_processes:
                    self._links.append(link := AcpConnection(self._setup))
            if link:
                link.hold()
                return link
            await asyncio.wait([link.closed for link in self._links], return_when=asyncio.FIRST_COMPLETED)

    def _park(self, turn: Turn, prompt: AcpPrompt) -> None:
        run = turn.run.log.run
        watchers = (
            self._tasks.spawn(self._drop_at_ending(turn.session_id, later_events(turn))),
            self._tasks.spawn(self._fail_at_death(prompt, run, later_events(turn))),
        )
        self._waiting[turn.session_id] = _Waiting(prompt, run, watchers)

    def _unpark(self, session_id: str) -> AcpPrompt | None:
        if (waiting := self._waiting.pop(session_id, None)) is None:
            return None
        for watcher in waiting.watchers:
            watcher.cancel()
        return waiting.prompt

    def _take_up(self, turn: Turn) -> AcpPrompt:
        if prompt := self._unpark(turn.session_id):
            return prompt
        failure = lost_request(turn.node.name)
        raise RunError(failure.message, failure.code)

    async def _check_expiry(self, turn: Turn) -> None:
        """No one is there to see what the agent would do next, so its prompt is cancelled."""
        asked = await self._host.storage.read(interrupts.of_run, turn.run_id)
        if any(i.status == "expired" and i.key.startswith(f"{turn.path}#") for i in asked):
            raise RunError(f"No one answered {turn.node.name} in time, so the call did not run.", "timed_out")

    async def _drop_at_ending(self, session_id: str, events: AsyncGenerator[Event]) -> None:
        with contextlib.suppress(Unavailable):  # the server is shutting down, and `aclose` follows
            async for _ in events:
                pass
            self._drop(session_id)

    async def _fail_at_death(self, prompt: AcpPrompt, run: Run, events: AsyncGenerator[Event]) -> None:
        failure = await asyncio.shield(prompt.link.ended)
        with contextlib.suppress(Unavailable):
            async with contextlib.aclosing(events):
                async for event in events:  # other members may still be at work, and only then does the run wait
                    if isinstance(event, RunWaiting):
                        await self._host.runner.abandon(run, failure)

    def _drop(self, session_id: str) -> None:
        if prompt := self._unpark(session_id):
            self._close(session_id, prompt)

    def _close(self, session_id: str, prompt: AcpPrompt) -> None:
        """In the background, so that a run's ending does not wait for the agent. The session's next turn does."""
        task = self._closing[session_id] = self._tasks.spawn(prompt.close())
        task.add_done_callback(lambda _: self._closing.pop(session_id, None))
