"""A session while an editor has it open."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

from agentpool.manifest import McpServerConfig
from agentpool.messages import Message
from agentpool.pool import AgentPool
from agentpool.requests import Caller, RunRequest
from agentpool.store import Run
from agentpool.tools import McpServers
from agentpool_server.acp_server.converter import Converter
from agentpool_server.acp_server.editor import Editor
from agentpool_server.acp_server.turn import Stage, Turn


class OpenSession:
    """While it is entered, it holds the editor's MCP servers and shows the session's turns one after another."""

    def __init__(self, pool: AgentPool, caller: Caller, editor: Editor, session_id: str, cwd: Path) -> None:
        self._pool = pool
        self._id = session_id
        self._stage = Stage(pool.runner, caller, editor, Converter(session_id))
        self._servers = McpServers(cwd)
        self._turns: dict[str, Turn] = {}
        self._last: asyncio.Task[Any] | None = None
        # First come, first served: prompts keep their order, and a cancellation finds every prompt sent before it.
        self._in_order = asyncio.Lock()

    async def __aenter__(self) -> Self:
        await self._servers.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        turns = list(self._turns.values())
        try:
            for turn in turns:
                turn.task.cancel()
            await asyncio.gather(*(turn.task for turn in turns), return_exceptions=True)
            for turn in reversed(turns):
                if turn.prompted:
                    await self._pool.runner.release(turn.run)
        finally:
            await self._servers.__aexit__()

    def lend(self, servers: Sequence[McpServerConfig]) -> None:
        """Offer the tools of these servers to every run from now on."""
        self._stage.toolsets = [self._servers.toolset(servers, confirm="per_tool")] if servers else []

    async def replay(self) -> None:
        """Show the history now, and the runs that are still under way once the calling task has ended."""
        stage = self._stage
        async with self._in_order:
            known = set(self._turns)
            unfinished = await self._pool.runner.unfinished(stage.caller, self._id)
            messages = await self._pool.sessions.messages(stage.caller, self._id)
            converter = Converter(self._id) if self._turns else stage.converter  # a turn may be using that one
            await stage.editor.show(converter.replay(messages, {run.id for run in unfinished}))
            if not self._turns:
                self._last = asyncio.current_task()
            for run in unfinished:
                if run.id not in known:
                    self._follow(run, prompted=False)

    async def prompt(self, message: Message) -> Turn:
        """Start a turn, or queue it behind those that are under way."""
        pool, stage = self._pool, self._stage
        async with self._in_order:
            known = set(self._turns)
            last_node = (await pool.sessions.get(stage.caller, self._id)).node
            node = last_node if last_node and last_node in pool else pool.default_node.name
            request = RunRequest(node=node, messages=(message,), caller=stage.caller, session=self._id, origin="acp")
            run = await pool.runner.submit(request, toolsets=stage.toolsets)
            try:
                if run.status == "queued":  # another client's run may be ahead, and must not wait unseen
                    line = await pool.runner.unfinished(stage.caller, self._id)
                    for ahead in takewhile(lambda other: other.id != run.id, line):
                        if ahead.id not in known:
                            self._follow(ahead, prompted=False)
            except BaseException:
                await pool.runner.release(run)
                raise
            return self._follow(run, prompted=True)

    async def cancel(self) -> None:
        async with self._in_order:
            for turn in reversed(list(self._turns.values())):  # the queued ones first, or they would start
                await turn.cancel()

    def _follow(self, run: Run, *, prompted: bool) -> Turn:
        turn = self._turns[run.id] = Turn(self._stage, run, prompted=prompted, after=self._last)
        turn.task.add_done_callback(lambda _: self._turns.pop(run.id))
        self._last = turn.task
        return turn
