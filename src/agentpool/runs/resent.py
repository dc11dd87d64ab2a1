"""Completes the history of a client that keeps no session.

Such a client is not shown the agent's own tool calls, so what it sends back lacks them, and the model would make them
again. An id that we gave out leads back to the run, whose stored messages then replace the client's copy.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from sqlalchemy import Connection, select

from agentpool.errors import NotFound
from agentpool.ids import new_id
from agentpool.messages import Message, Part, Text, ToolResult
from agentpool.records import Run
from agentpool.requests import Caller, RunRequest
from agentpool.store import interrupts, runs, schema, sessions, transcripts

NOTE = "run.output"
"""A note whose key is the id of a message or call that a client may send back, and whose value is its run's id."""

NOT_RUN = "This call has not run. It waits for a person's answer, so do not make it again."

_OWN_ID = re.compile(r"(msg|call|int)_[0-9a-f]{32}")
_IDS_PER_QUERY = 500


class RunOutput(NamedTuple):
    run: Run
    messages: list[Message]
    """What its node wrote."""

    @property
    def client_calls(self) -> set[str]:
        return {call.id for call in self.run.reply.client_calls} if self.run.reply else set()


def outputs_by_id(connection: Connection, caller: Caller, ids: Sequence[str]) -> dict[str, RunOutput]:
    """For those ids of messages, calls and interrupts that are from a run which the caller may see."""
    own = [given for given in dict.fromkeys(ids) if _OWN_ID.fullmatch(given)]
    notes, asked = schema.notes.c, schema.interrupts.c
    run_ids: dict[str, str] = {}
    for start in range(0, len(own), _IDS_PER_QUERY):
        some = own[start : start + _IDS_PER_QUERY]
        noted = select(notes.key, notes.value).where(notes.kind == NOTE, notes.key.in_(some))
        for query in noted, select(asked.id, asked.run_id).where(asked.id.in_(some)):
            run_ids.update((row[0], row[1]) for row in connection.execute(query))
    outputs: dict[str, RunOutput] = {}
    for run_id in set(run_ids.values()):
        with suppress(NotFound):
            run = runs.get(connection, caller, run_id)
            written = transcripts.visible(connection, run.session_id, run.id)
            outputs[run_id] = RunOutput(run, [message for message in written if message.node])
    return {given: outputs[run_id] for given, run_id in run_ids.items() if run_id in outputs}


def may_be_incomplete(request: RunRequest) -> bool:
    sent = (message for message in request.messages if message.role == "assistant")
    if request.session is not None and not request.resent:
        return False
    return any(message.calls or message.id.startswith("int_") or request.referable for message in sent)


def completed(connection: Connection, request: RunRequest) -> RunRequest:
    """The request with the calls, results and reasoning that its history lacks. A session has them already."""
    if request.session and sessions.find(connection, request.caller, request.session):
        return request
    outputs = outputs_by_id(connection, request.caller, list(_ids_in(request.messages)))
    sent_calls = {call.id for message in request.messages for call in message.calls}
    groups = [list(group) for _, group in groupby(request.messages, lambda message: message.role)]
    origins = [_origin(group, outputs, sent_calls) for group in groups]
    messages: list[Message] = []
    restored: set[str] = set()
    for index, (group, output) in enumerate(zip(groups, origins, strict=True)):
        if output is None or _continues_later(output, groups[index:], origins[index:]):
            messages += group
        elif output.run.id not in restored:  # a client may have put each of one response's calls beside its result
            restored.add(output.run.id)
            messages += _restored(connection, output, group, sent_calls)
    return replace(request, messages=tuple(messages))


def _ids_in(messages: Sequence[Message]) -> Iterator[str]:
    for message in messages:
        if message.role == "assistant":
            yield from (message.id, *(call.id for call in message.calls))


def _origin(group: Sequence[Message], outputs: dict[str, RunOutput], sent_calls: set[str]) -> RunOutput | None:
    """The one run that these messages are from, unless the client has that run's own calls."""
    found = {outputs[given].run.id: outputs[given] for given in _ids_in(group) if given in outputs}
    if len(found) != 1:
        return None
    [output] = found.values()
    calls = {call.id for message in output.messages for call in message.calls}
    if not calls or not sent_calls.isdisjoint(calls - output.client_calls):
        return None
    # A call that the client added has its result in the history, and must stay.
    return output if all(call.id in calls for message in group for call in message.calls) else None


def _continues_later(output: RunOutput, groups: Sequence[list[Message]], origins: Sequence[RunOutput | None]) -> bool:
    """Whether the run went on after a user's message, which answered its question. It is restored there."""
    user = next((index for index, group in enumerate(groups) if group[0].role == "user"), len(groups))
    return any(origin is output for origin in origins[user:])


def _restored(connection: Connection, output: RunOutput, sent: Sequence[Message], calls: set[str]) -> list[Message]:
    """Copies, as if the client had sent them. Its edits stand: to the text, and in the calls that it left out."""
    left_out = output.client_calls - calls
    text = "\n\n".join(message.text for message in sent if message.text)
    edited = _without_spaces(text) not in _without_spaces("".join(message.text for message in output.messages))
    last = next(message for message in reversed(output.messages) if message.role == "assistant")
    copies: list[Message] = []
    for message in output.messages:
        parts: list[Part] = [part for part in message.parts if not (part.type == "tool_call" and part.id in left_out)]
        if edited:
            parts = list[Part](part for part in parts if part.type != "text")
            if message is last:
                parts.insert(sum(part.type == "reasoning" for part in parts), Text(text))
        copies.append(replace(message, parts=tuple(parts), id=new_id("msg"), run_id=None, node=None, usage=None))
    if output.run.status == "waiting":
        finished = {result.call_id for message in output.messages for result in message.results}
        asked = {interrupt.call_id for interrupt in interrupts.open_in(connection, output.run.id)}
        held = [call for call in last.calls if call.id in asked - finished]
        copies += [Message("tool", (ToolResult(call.id, call.name, NOT_RUN, "rejected"),)) for call in held]
    return copies


def _without_spaces(text: str) -> str:
    return "".join(text.split())
