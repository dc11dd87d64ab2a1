"""The files that tools and agents give: the stage that adds them to a turn's answer, and reading them for clients."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

from agentpool.bus import EventBus
from agentpool.errors import NotFound
from agentpool.events import Event, RunCompleted, ToolCallFinished
from agentpool.messages import ChatMessage, File, Message, Reply, TeamRun, as_text
from agentpool.nodes.files import check_sizes, split_files
from agentpool.nodes.node import AnyNode, Turn, TurnHandler
from agentpool.requests import Caller
from agentpool.store import audit, files
from agentpool.store.database import Database
from agentpool.store.files import LoadedFiles

R = TypeVar("R", bound=Reply)


async def exchange_files(proceed: TurnHandler, node: AnyNode, turn: Turn) -> Any:
    """Give the node the data of the files that it sees, and add the files of its tools and members to its answer."""
    transcript = turn.transcript
    if wanted := [*turn.input.files, *transcript.files_to_read()]:
        loaded = await load_for_turn(turn, wanted)
        turn.input = turn.input.map_files(loaded.fill)
        transcript.fill_files(loaded.fill)
    output = await proceed(node, turn)
    if isinstance(output, ChatMessage):
        reply = cast("Reply", output)
    else:
        values, returned = split_files(output)
        content = values[0] if len(values) == 1 else "\n\n".join(map(as_text, values))
        reply = ChatMessage(content, files=tuple(returned))
    members = reply.messages if isinstance(reply, TeamRun) else ()
    given = (*(file for member in members for file in member.files), *transcript.given_files(), *reply.files)
    return replace(reply, files=keep_files(turn, given)) if given else cast(Any, output)


def keep_files(turn: Turn, given: tuple[File, ...]) -> tuple[File, ...]:
    """Store the files, and return each once. Raises `RunError` if one is too large."""
    check_sizes(given, turn.run.host.manifest.limits.max_file_size)
    return tuple({file.id or file: file for file in turn.transcript.store_files(given)}.values())


async def load_for_turn(turn: Turn, wanted: list[File]) -> LoadedFiles:
    if any(file.id and file.data is None for file in wanted):
        await turn.run.log.sync()  # this run may have produced the files, and not stored them yet
    return await LoadedFiles.read(turn.run.host.storage, turn.run.session.id, wanted)


async def with_data(turn: Turn, reply: R) -> R:
    """A reply within a run, with the data of its files."""
    return reply.map_files((await load_for_turn(turn, reply.all_files)).fill) if reply.files else reply


class FileService:
    """Reads stored files for clients."""

    def __init__(self, database: Database, bus: EventBus) -> None:
        self._database = database
        self._bus = bus

    async def get(self, caller: Caller, file_id: str) -> File:
        """A file with its data. Raises `NotFound` unless the caller may see a session that has it."""
        session_id = await self._session_with(caller, file_id)
        if session_id is None:  # the event that names a file is sent a moment before both are stored
            await self._bus.flush_all()
            session_id = await self._session_with(caller, file_id)
        if session_id:
            await audit.record_reads(self._database, caller, session_id)
            if file := (await self._database.read(files.load, session_id, [file_id])).get(file_id):
                return file
        raise NotFound("There is no such file. It may have been deleted with its session.")

    async def with_data(self, reply: R, up_to: float = math.inf) -> R:
        """A run's reply, with the data of the files that fit in `up_to` bytes. Getting the reply checked access."""
        return reply.map_files(await self._fill(reply.session_id or "", reply.all_files, up_to))

    async def messages_with_data(
        self, session_id: str, messages: Sequence[Message], up_to: float = math.inf
    ) -> list[Message]:
        """Like `with_data`, for a session's messages."""
        fill = await self._fill(session_id, [file for message in messages for file in message.all_files], up_to)
        return [message.map_files(fill) for message in messages]

    async def event_with_data(self, run_id: str, event: Event, up_to: float) -> Event:
        """Like `with_data`, for a tool's result or a run's ending. Any other event is returned as it is."""
        if isinstance(event, RunCompleted) and event.reply.files:
            return replace(event, reply=await self.with_data(event.reply, up_to))
        if isinstance(event, ToolCallFinished) and event.result.files:
            await self._bus.flush(run_id)
            fill = await self._fill(event.session_id, event.result.files, up_to)
            return replace(event, result=event.result.map_files(fill))
        return event

    async def _fill(self, session_id: str, wanted: Sequence[File], up_to: float) -> Callable[[File], File]:
        fitting: dict[str, File] = {}
        for file in wanted:
            if file.id and file.id not in fitting and (size := file.size or 0) <= up_to:
                fitting[file.id], up_to = file, up_to - size
        return (await LoadedFiles.read(self._database, session_id, fitting.values())).fill

    async def _session_with(self, caller: Caller, file_id: str) -> str | None:
        return await self._database.read(files.session_with, caller, file_id) if file_id.isprintable() else None
