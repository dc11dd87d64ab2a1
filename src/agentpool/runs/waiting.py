"""Lets a conversation go on while an earlier run waits for someone else's approval.

If a message's sender may not answer that approval, the earlier run keeps waiting and the message gets a new run. This
module tells the new run which calls are pending, and which outcomes its client has missed.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from sqlalchemy import Connection

from agentpool.events import replay
from agentpool.interrupts import Interrupt
from agentpool.messages import Message, Text, ToolResult, as_history, as_text
from agentpool.nodes.node import Turn
from agentpool.records import MISSED_REPLIES, Run, Session
from agentpool.store import interrupts, runs, transcripts

CALL_PENDING = "This call has no result yet, as it waits for an approval. Do not make it again."


@dataclass(frozen=True, slots=True)
class OtherRuns:
    """The state of a session's other runs when a run is claimed. None of them can go on while that run is running."""

    paused: Mapping[str, Sequence[Interrupt]] = field(default_factory=dict[str, Sequence[Interrupt]])
    """The interrupts of each paused run's last wait, by the run's id. They may have been answered since."""
    missed: Sequence[Message] = ()
    """The messages that the client has missed: what ended `unseen_runs` wrote after they began to wait."""

    @classmethod
    def load(cls, connection: Connection, session: Session, unfinished: Sequence[Run], own_id: str) -> OtherRuns:
        paused = {run.id: _last_wait(connection, run) for run in unfinished if run.started_at and run.id != own_id}
        unseen = (runs.by_id(connection, run_id) for run_id in session.unseen_runs)
        return cls(paused, [message for run in unseen if run and run.ended_at for message in _outcome(connection, run)])

    @property
    def approvals(self) -> list[Interrupt]:
        """The approvals whose calls may still run."""
        return [asked for wait in self.paused.values() for asked in wait if _is_pending(asked)]

    def history(self, stored: Sequence[Message], own_id: str) -> list[Message]:
        """The messages as a run is shown them: turn by turn, with each paused turn saying what it waits for."""
        messages = as_history(stored, own_id)
        for run_id, wait in self.paused.items():
            if positions := [index for index, message in enumerate(messages) if message.run_id == run_id]:
                end = positions[-1] + 1
                messages[end:end] = _pending_notes(messages[positions[0] : end], wait)
        return messages

    def is_missed_by(self, sent: Sequence[Message], stored: Sequence[Message]) -> bool:
        """Whether a client lacks the missed messages. One that has reloaded the session resends them as its last."""
        if not (texts := [message.text for message in self.missed if message.text]):
            return True
        last_sent = next((m.text for m in reversed(sent) if m.role == "assistant" and m.text), None)
        return last_sent != texts[-1] or sum(message.text == last_sent for message in stored) != 1

    def catch_up(self, turn: Turn, *, repeats_missed: bool) -> None:
        """Record whether a starting run overtakes paused runs. The session owner's run also updates `unseen_runs`.

        With `repeats_missed`, the client cannot follow the session, so the missed messages are sent as this run's
        first events. They are not stored again.
        """
        run, session = turn.run, turn.run.session
        if self.paused:
            turn.journal.has_passed = True
        is_structured = bool(self.missed and (turn.options.output_schema or turn.node.output_schema))
        if run.caller.user != session.user or (repeats_missed and is_structured):  # text would spoil the JSON
            return
        if (unseen := tuple(self.paused)) != session.unseen_runs:
            run.session = replace(session, unseen_runs=unseen)
            run.log.changes.session["unseen_runs"] = unseen
        if repeats_missed and self.missed:
            texts = [message.text for message in self.missed if message.text]
            run.log.changes.run["metadata"] = {**run.log.run.metadata, MISSED_REPLIES: texts}
            turn.transcript.missed_files += (file.without_data() for message in self.missed for file in message.files)
            for event in replay(session.id, self.missed):
                turn.emit(event)


def _last_wait(connection: Connection, run: Run) -> list[Interrupt]:
    asked = interrupts.of_run(connection, run.id)
    return [interrupt for interrupt in asked if interrupt.wait_id == asked[-1].wait_id]


def _is_pending(interrupt: Interrupt) -> bool:
    return interrupt.kind == "approval" and interrupt.status in ("open", "approved")


def _outcome(connection: Connection, run: Run) -> list[Message]:
    """The messages that an ended run wrote after its first wait. If the run has no reply, a note says why."""
    asked = interrupts.of_run(connection, run.id)
    written = [m for m in transcripts.visible(connection, run.session_id, run.id) if m.node]
    later = [m for m in written if asked and m.created_at > asked[0].created_at and m.status == "complete"]
    if run.reply:
        return later
    ending = f"failed: {run.error.message}" if run.error else "was cancelled."
    return [*later, Message("assistant", (Text(f"The request that waited for an approval {ending}"),))]


def _pending_notes(turn: Sequence[Message], wait: Sequence[Interrupt]) -> list[Message]:
    """The notes on a paused turn: a result for each open call, and a text for nodes that are shown no calls.

    The notes are never stored. They have the id of the message that they follow, so that a summary can end with them.
    """
    last = turn[-1]
    finished = {result.call_id for message in turn for result in message.results}
    calls = [call for message in turn for call in message.calls if call.id not in finished]
    results = tuple(ToolResult(call.id, call.name, CALL_PENDING) for call in calls)
    lines = [
        f"[The call of {asked.tool} with {as_text(asked.arguments)} is pending: it waits for {asked.approver}. "
        "It runs by itself once it is approved, and must not be made again.]"
        for asked in filter(_is_pending, wait)
    ]
    text = Text("\n".join(lines) or "[This request is paused, and will be finished later.]")
    notes = [Message("tool", results, last.id, last.run_id, last.node)] if results else []
    return [*notes, Message("assistant", (text,), last.id, last.run_id)]
