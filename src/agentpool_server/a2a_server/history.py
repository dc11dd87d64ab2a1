"""A task's `history`: the client's first message, then each question and its answer. The result is an artifact."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from a2a import types as wire
from google.protobuf.json_format import MessageToDict, ParseDict

from agentpool.events import RunWaiting
from agentpool.interrupts import Interrupt
from agentpool.nodes.external.a2a.parts import data_part
from agentpool.pool import AgentPool
from agentpool.requests import Caller
from agentpool.store import Run
from agentpool.store.notes import SessionNote
from agentpool_server.a2a_server import tasks

ANSWERS = "a2a.answer"
"""By message id, an answer and the interrupts that it closed: a repeat must not answer the run's next question."""
_INPUTS = "a2a.input"
"""By run id, the parts of a first message that is more than the run's prompt."""


def stored_parts(message: wire.Message) -> list[dict[str, Any]]:
    return [MessageToDict(part) for part in message.parts]


async def keep_input(pool: AgentPool, run: Run, message: wire.Message) -> None:
    if list(message.parts) != [wire.Part(text=run.prompt)]:
        await pool.notes.put(run.session_id, _INPUTS, run.id, stored_parts(message))


async def history_of(pool: AgentPool, caller: Caller, run: Run) -> list[wire.Message]:
    history = list(tasks.task_of(run).history)
    for note in await pool.notes.find(caller, _INPUTS, session_id=run.session_id, key=run.id):
        history = [_user_message(run, run.metadata["a2a_message_id"], note.value)]
    if run.position and (asked := await pool.runner.interrupts_of(caller, run.id)):
        notes = await pool.notes.find(caller, ANSWERS, session_id=run.session_id)
        answers = [note for note in notes if note.value["task"] == run.id and "parts" in note.value]
        history += _exchanges(run, asked, answers)
    return history


def _exchanges(run: Run, asked: Sequence[Interrupt], answers: list[SessionNote]) -> Iterator[wire.Message]:
    told: set[str] = set()
    for interrupt in asked:
        if interrupt.status == "open":
            continue
        while any(interrupt.id in note.value["interrupts"] for note in answers):
            note = answers.pop(0)
            told.update(note.value["interrupts"])
            yield _question(run, [one for one in asked if one.id in note.value["asked"]])
            yield _user_message(run, note.key, note.value["parts"])
        if interrupt.id not in told:  # it was answered through another protocol, or not at all
            yield _question(run, [interrupt])
            if interrupt.answer and interrupt.status in ("approved", "rejected"):
                verdict = {"id": interrupt.id, "approved": interrupt.answer.approved, "value": interrupt.answer.value}
                part = data_part({name: value for name, value in verdict.items() if value is not None})
                yield tasks.message_of(run, f"{interrupt.id}-answer", wire.Role.ROLE_USER, [part])
    if run.interrupts:
        yield _question(run, run.interrupts)


def _question(run: Run, asked: Sequence[Interrupt]) -> wire.Message:
    return tasks.stopped(run, RunWaiting(run.session_id, run.id, tuple(asked), run.usage)).message


def _user_message(run: Run, message_id: str, parts: Sequence[dict[str, Any]]) -> wire.Message:
    return tasks.message_of(run, message_id, wire.Role.ROLE_USER, [ParseDict(part, wire.Part()) for part in parts])
