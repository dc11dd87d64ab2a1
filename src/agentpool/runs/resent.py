"""Reconciles the history that a client resends with what is stored.

With a session, messages that it already holds are dropped, so that the model sees each once. Without a session, the
history lacks the agent's own tool calls, which such clients are not shown, and the model would repeat them. So the ids
in the history are traced to their runs, whose stored messages replace the client's copies.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, takewhile
from typing import NamedTuple

from sqlalchemy import Connection

from agentpool.errors import NotFound, RunError
from agentpool.ids import new_id
from agentpool.messages import Message, Part, Text, ToolResult
from agentpool.records import Run
from agentpool.requests import Caller, RunRequest
from agentpool.runs.edits import without_spaces
from agentpool.store import interrupts, runs, sessions, transcripts

OUTPUT_NOTE = "run.output"
"""The kind of note that maps the id of a message or call, which a client may send back, to its run's id."""

NOT_RUN = "This call has not run. It waits for a person's answer, so do not make it again."

_OWN_ID = re.compile(r"(msg|call|int)_[0-9a-f]{32}")


class RunOutput(NamedTuple):
    run: Run
    messages: list[Message]
    """The messages that the run's node wrote."""

    @property
    def client_calls(self) -> set[str]:
        return {call.id for call in self.run.reply.client_calls} if self.run.reply else set()


def split_messages(
    request: RunRequest, stored: Sequence[Message], *, is_whole: bool
) -> tuple[list[Message], list[Message]]:
    """Split a request's messages into earlier history, which only this run sees, and those to add to the session.

    `stored` are the session's latest messages, and with `is_whole` all of them.

    Raises:
        RunError: The input has a result for a tool call that is not open.
    """
    messages = list(request.messages)
    before: list[Message] = []
    if request.resent and stored:
        before, messages = before_session(request, stored[0]) if is_whole else [], _unseen(request.latest, stored)
    elif request.resent and request.session is None:
        start = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
        before, messages = messages[:start], messages[start:]
    if any(message.results for message in request.latest):
        _check_tool_results([*stored, *messages], len(messages))
    return before, messages


def outputs_by_id(connection: Connection, caller: Caller, ids: Sequence[str]) -> dict[str, RunOutput]:
    """The run behind each id of a message, call or interrupt, as far as the caller may see it."""
    own = [given for given in dict.fromkeys(ids) if _OWN_ID.fullmatch(given)]
    run_ids = runs.ids_by_output(connection, OUTPUT_NOTE, own)
    outputs: dict[str, RunOutput] = {}
    for run_id in set(run_ids.values()):
        with suppress(NotFound):
            run = runs.get(connection, caller, run_id)
            written = transcripts.visible(connection, run.session_id, run.id)
            outputs[run_id] = RunOutput(run, [message for message in written if message.node])
    return {given: outputs[run_id] for given, run_id in run_ids.items() if run_id in outputs}


def may_lack_calls(request: RunRequest) -> bool:
    """Whether `restore_calls` could change the request. It needs no database access."""
    sent = (message for message in request.messages if message.role == "assistant")
    if request.session is not None and not request.resent:
        return False
    return any(message.calls or message.id.startswith("int_") or request.referable for message in sent)


def restore_calls(connection: Connection, request: RunRequest) -> RunRequest:
    """Add the calls, results and reasoning that a request's history lacks, unless its session has them.

    If its history shows a run that waited for someone else, a request without a session joins that run's session,
    until the client has been told the outcome.
    """
    if request.session and sessions.find(connection, request.caller, request.session):
        return request
    outputs = outputs_by_id(connection, request.caller, list(_ids_in(request.messages)))
    if request.session is None and (session_id := _session_with_unseen_outcome(connection, request, outputs)):
        return replace(request, session=session_id, resent=True)
    sent_calls = {call.id for message in request.messages for call in message.calls}
    groups = [list(group) for _, group in groupby(request.messages, lambda message: message.role)]
    sources = [_source_run(group, outputs, sent_calls) for group in groups]
    messages: list[Message] = []
    restored: set[str] = set()
    for index, (group, output) in enumerate(zip(groups, sources, strict=True)):
        if output is None or _continues_later(output, groups[index:], sources[index:]):
            messages += group
        elif output.run.id not in restored:  # a client may split one response, to put each call beside its result
            restored.add(output.run.id)
            messages += _restored_messages(connection, output, group, sent_calls)
    return replace(request, messages=tuple(messages))


def _session_with_unseen_outcome(
    connection: Connection, request: RunRequest, outputs: dict[str, RunOutput]
) -> str | None:
    """The session of a run that the history shows waiting, and whose outcome the client has yet to see."""
    shown = [outputs[given].run for given in _ids_in(request.messages) if given.startswith("int_") and given in outputs]
    for run in shown if request.catches_up and not request.auxiliary else ():
        session = sessions.get(connection, request.caller, run.session_id)
        if run.id in session.unseen_runs and session.user == request.caller.user:
            return session.id
    return None


def before_session(request: RunRequest, first: Message) -> list[Message]:
    """The start of a conversation, which a session lacks if the client began to use it midway."""
    earlier = request.messages[: -len(request.latest)]
    return list(earlier[: next((index for index, message in enumerate(earlier) if _same_content(message, first)), 0)])


def _unseen(latest: Sequence[Message], stored: Sequence[Message]) -> list[Message]:
    """The messages without those that the session stored in an earlier attempt, which failed or was cancelled."""
    known = {message.id: message for message in stored}
    # An edited message that kept its id counts as new.
    latest = [m if _same_content(m, known.get(m.id, m)) else replace(m, id=new_id("msg")) for m in latest]
    unanswered = list(takewhile(lambda message: not message.is_answer, reversed(stored)))
    unseen = [m for m in latest if m.id not in known and not any(_same_content(m, earlier) for earlier in unanswered)]
    if unseen or (stored[-1].role != "assistant" or stored[-1].status == "failed"):
        return unseen
    return [replace(latest[-1], id=new_id("msg"))]  # the same text after an answer is a new turn


def _same_content(one: Message, other: Message) -> bool:
    if one.role == "tool":
        return [result.call_id for result in one.results] == [result.call_id for result in other.results]
    return (one.role, one.text, one.files) == (other.role, other.text, other.files)


def _check_tool_results(messages: Sequence[Message], new: int) -> None:
    """Each result in the last `new` messages must belong to an open call."""
    open_calls: set[str] = set()
    for index, message in enumerate(messages):
        if message.role == "assistant" and message.status != "failed":
            open_calls = {call.id for call in message.calls}
        for result in message.results:
            if result.call_id not in open_calls and index >= len(messages) - new:
                raise RunError(f"No call with the id {result.call_id!r} is waiting for a result.", "invalid_input")
            open_calls.discard(result.call_id)


def _ids_in(messages: Sequence[Message]) -> Iterator[str]:
    for message in messages:
        if message.role == "assistant":
            yield from (message.id, *(call.id for call in message.calls))


def _source_run(group: Sequence[Message], outputs: dict[str, RunOutput], sent_calls: set[str]) -> RunOutput | None:
    """The single run that wrote these messages. None if the client already has that run's own calls."""
    found = {outputs[given].run.id: outputs[given] for given in _ids_in(group) if given in outputs}
    if len(found) != 1:
        return None
    [output] = found.values()
    calls = {call.id for message in output.messages for call in message.calls}
    if not calls or not sent_calls.isdisjoint(calls - output.client_calls):
        return None
    # A call that the client added has a result in the history, so the client's version must stay.
    return output if all(call.id in calls for message in group for call in message.calls) else None


def _continues_later(output: RunOutput, groups: Sequence[list[Message]], sources: Sequence[RunOutput | None]) -> bool:
    """Whether the run continued after a user's message answered its question. It is then restored at that point."""
    user = next((index for index, group in enumerate(groups) if group[0].role == "user"), len(groups))
    return any(source is output for source in sources[user:])


def _restored_messages(
    connection: Connection, output: RunOutput, sent: Sequence[Message], calls: set[str]
) -> list[Message]:
    """A run's messages as if the client had sent them, keeping the client's edits to the text and omitted calls."""
    left_out = output.client_calls - calls
    text = "\n\n".join(message.text for message in sent if message.text)
    edited = without_spaces(text) not in without_spaces("".join(message.text for message in output.messages))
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
        asked = {interrupt.call_id for interrupt in interrupts.open_in_run(connection, output.run.id)}
        pending = [call for call in last.calls if call.id in asked - finished]
        copies += [Message("tool", (ToolResult(call.id, call.name, NOT_RUN, "rejected"),)) for call in pending]
    return copies
