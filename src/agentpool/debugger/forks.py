"""What a re-run takes over from the original: its session up to the run, and its journal up to the step.

Both go by lists of what may pass. Answers lie with a run's interrupts and grants with its session, so neither does.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from sqlalchemy import Connection

from agentpool.debugger.history import CheckpointHistory
from agentpool.messages import Message
from agentpool.nodes.checkpoints import EDIT, StoredCheckpoint
from agentpool.requests import Caller
from agentpool.store import Run, Session, sessions, transcripts
from agentpool.store.logs import CHECKPOINT

_ROUND = re.compile(r"round:(\d+):")
_REWRITTEN_INPUT = re.compile(r"\w*middleware\.\d+\.before")


def session_before(connection: Connection, caller: Caller, run: Run) -> tuple[Session, list[Message]]:
    """A fork of the run's session without the run and what followed, and the messages that the run was sent."""
    source = sessions.get(connection, caller, run.session_id)
    messages = transcripts.load(connection, source.id)
    sent = [m for m in messages if m.run_id == run.id and not (m.node or m.summarizes)]
    began = run.started_at or run.created_at
    earlier = list(takewhile(lambda m: m.run_id != run.id and m.created_at <= began, messages))
    kept = {"node": run.node, "cwd": source.cwd, "state": source.state, "title": source.title}
    fork = sessions.create(
        connection, caller, forked_from=source.id, forked_at=earlier[-1].id if earlier else None, **kept
    )
    transcripts.append(connection, ((fork.id, replace(message, run_id=None)) for message in earlier))
    return fork, sent


def journal_before(history: CheckpointHistory, lineage: Sequence[StoredCheckpoint]) -> dict[str, Any]:
    """The entries by which a new run replays up to the first of these steps, each of which lies inside the next."""
    rounds = {mark.owner: mark.round for mark in lineage}
    reached = [m for m in history.marks.values() if m.path and m.round <= rounds.get(m.owner, -1)]
    # A failure in an earlier round was one that its team went on after.
    done = {m.path for m in reached if m not in lineage and (m.status == "completed" or m.round < rounds[m.owner])}
    inside_done = tuple(f"{path}{separator}" for path in done for separator in "#/")
    edits = {mark.path + EDIT for mark in reached}
    seed: dict[str, Any] = {}
    for key, value in history.journal.items():
        path, _, name = key.partition("#")
        if key.startswith(inside_done):
            if name not in ("session", "usage"):
                seed[key] = {**value, "reused": True} if key.endswith(CHECKPOINT) else value
        elif key in edits or (path in rounds and _is_settled(name, rounds[path])):
            seed[key] = value
        elif key.startswith("#context:") and lineage:
            seed[key] = {teller: text for teller, text in value.items() if teller.startswith(inside_done)}
    return seed


def _is_settled(name: str, last_round: int) -> bool:
    if numbered := _ROUND.match(name):
        return int(numbered[1]) <= last_round
    return name == "definition" or bool(_REWRITTEN_INPUT.fullmatch(name))
