"""The pool's records as OpenCode's JSON: sessions, errors, usage, diffs, tool calls, permissions and questions.

OpenCode omits a field rather than sending null.
"""

from __future__ import annotations

import difflib
import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

from agentpool.decoding import lines_of
from agentpool.errors import Failure
from agentpool.events import PlanEntry, ToolCallStarted
from agentpool.interrupts import Interrupt
from agentpool.messages import FileChange, ToolResult, Usage, as_text
from agentpool.records import Session

Json = dict[str, Any]
OpenCodeEvent = tuple[str, Json]
"""An OpenCode event's type and properties."""

VERSION = "1.19.5"
"""The OpenCode release whose API is implemented."""
PROVIDER = PROJECT = "agentpool"
OWN_MODEL = "own"

ABORTED: Json = {"name": "MessageAbortedError", "data": {"message": "The run was cancelled."}}

_MAIN_ARGUMENTS = {
    "bash": "command",
    "read": "filePath",
    "write": "filePath",
    "edit": "filePath",
    "glob": "pattern",
    "grep": "pattern",
    "webfetch": "url",
    "websearch": "query",
    "task": "description",
    "todowrite": "todos",
    "question": "questions",
    "skill": "name",
    "apply_patch": "patchText",
    "execute": "code",
}
"""The tools for which OpenCode has a special view, and the argument that each view requires."""


def without_none(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def milliseconds(time: datetime) -> int:
    return int(time.timestamp() * 1000)


def message_id(pool_id: str) -> str:
    """Return an id that OpenCode accepts. Clients of other protocols may choose ids in any format."""
    if re.fullmatch(r"msg\w*", pool_id, re.ASCII):
        return pool_id
    return f"msg_{hashlib.sha256(pool_id.encode()).hexdigest()[:32]}"


def with_prefix(pool_id: str, prefix: str) -> str:
    """Replace an id's prefix."""
    return f"{prefix}_{pool_id.partition('_')[2]}"


def session_view(session: Session, directory: str) -> Json:
    """`directory` is used if the session has no folder of its own."""
    untitled = f"@{session.node} subagent" if session.parent_id else "New session"
    return without_none(
        id=session.id,
        slug=session.alias or session.id,
        projectID=PROJECT,
        directory=session.cwd or directory,
        parentID=session.parent_id,
        title=session.title or untitled,
        agent=session.node,
        version=VERSION,
        metadata=session.metadata or None,
        time={"created": milliseconds(session.created_at), "updated": milliseconds(session.updated_at)},
        revert={"messageID": message_id(session.rewound_to)} if session.rewound_to else None,
    )


def session_event(kind: str, view: Json) -> OpenCodeEvent:
    return f"session.{kind}", {"sessionID": view["id"], "info": view}


def error_view(failure: Failure) -> Json:
    if not failure.code.startswith("model_"):
        return {"name": "UnknownError", "data": {"message": failure.message}}
    retryable = failure.code in ("model_unavailable", "model_rate_limited")
    return {"name": "APIError", "data": {"message": failure.message, "isRetryable": retryable}}


def usage_view(usage: Usage) -> Json:
    """OpenCode sums its counts, whereas the pool's totals already include cached and reasoning tokens."""
    tokens = {
        "input": max(usage.input_tokens - usage.cached_tokens, 0),
        "output": max(usage.output_tokens - usage.reasoning_tokens, 0),
        "reasoning": usage.reasoning_tokens,
        "cache": {"read": usage.cached_tokens, "write": 0},
    }
    return {"cost": usage.cost or 0, "tokens": tokens}


def todos_view(entries: Iterable[PlanEntry]) -> list[Json]:
    return [{"content": entry.text, "status": entry.status, "priority": "medium"} for entry in entries]


def diff_view(change: FileChange, directory: str) -> Json:
    name = change.path.removeprefix(directory.rstrip("/") + "/")
    lines = list(difflib.unified_diff(lines_of(change.old or ""), lines_of(change.new), name, name, lineterm=""))
    return {
        "file": name,
        "patch": "".join(f"{line}\n" for line in lines),
        "additions": sum(line.startswith("+") for line in lines[2:]),
        "deletions": sum(line.startswith("-") for line in lines[2:]),
        "status": "added" if change.old is None else "modified",
    }


def patch_of(changes: Iterable[FileChange], directory: str) -> str:
    return "".join(diff_view(change, directory)["patch"] for change in changes)


def diff_event(session_id: str, changes: Iterable[FileChange], directory: str) -> OpenCodeEvent:
    return "session.diff", {"sessionID": session_id, "diff": [diff_view(change, directory) for change in changes]}


def display_name(name: str, arguments: Json) -> str:
    """Rename a tool that only shares its name with an OpenCode tool, so that it gets the generic view."""
    return f"{name}_tool" if name in _MAIN_ARGUMENTS and _MAIN_ARGUMENTS[name] not in arguments else name


@dataclass(frozen=True, slots=True)
class OpenCodeToolCall:
    """A tool call, and its states in the format that OpenCode's view of that tool expects."""

    id: str
    message_id: str
    name: str
    input: Json
    started: int
    child: str | None = None

    @classmethod
    def from_event(cls, call: ToolCallStarted, started: int) -> Self:
        name, arguments = call.name, call.arguments
        if call.kind == "delegate":
            agent, prompt = arguments.get("agent", name.removeprefix("ask_")), arguments.get("prompt", "")
            return cls.task(call.call_id, call.message_id, as_text(agent), as_text(prompt), started)
        if call.kind == "question":
            name, arguments = "question", {"questions": [arguments]}
        return cls(call.call_id, call.message_id, display_name(name, arguments), arguments, started)

    @classmethod
    def task(cls, call_id: str, message_id: str, agent: str, prompt: str, started: int) -> Self:
        arguments = {"subagent_type": agent, "description": _one_line(prompt) or agent, "prompt": prompt}
        return cls(call_id, message_id, "task", arguments, started)

    @property
    def title(self) -> str:
        return _one_line(as_text(self.input.get(_MAIN_ARGUMENTS.get(self.name, ""), self.input)))

    def running(self) -> Json:
        return self._state("running", None, title=self.title)

    def failed(self, error: str, ended: int) -> Json:
        return self._state("error", ended, error=error)

    def finished(self, result: ToolResult, ended: int, directory: str) -> Json:
        output = as_text(result.content)
        if result.outcome == "rejected":
            return self.failed(f"{output} (rejected permission)", ended)  # this phrase makes the UI strike it out
        if result.outcome == "failed" and result.exit_code is None:  # a command that ran shows its output either way
            return self.failed(output, ended)
        return self._state("completed", ended, self._details(result, directory), title=self.title, output=output)

    def _state(self, status: str, ended: int | None, details: Json | None = None, **fields: Any) -> Json:
        metadata = without_none(sessionId=self.child) | (details or {})
        time = without_none(start=self.started, end=ended)
        return {"status": status, "input": self.input, "metadata": metadata, "time": time, **fields}

    def _details(self, result: ToolResult, directory: str) -> Json:
        match self.name:
            case "bash":
                return without_none(output=as_text(result.content), exit=result.exit_code)
            case "edit":
                return without_none(diff=patch_of(result.changes, directory) or None)
            case "write":
                return {"diagnostics": {}}  # without this key, the UI hides the written text
            case "todowrite":
                return {"todos": self.input["todos"]}
            case "question":
                return {"answers": [[as_text(result.content).removeprefix("The user answered: ")]]}
            case _:
                return {}


def _one_line(text: str) -> str:
    line = " ".join(text[:200].split())
    return line if len(line) <= 80 else f"{line[:79]}…"


def dialog_kind(interrupt: Interrupt) -> str:
    """OpenCode has two dialogs. Every interrupt other than a question is a permission request."""
    return "question" if interrupt.takes_reply else "permission"


def request_id(interrupt: Interrupt) -> str:
    return with_prefix(interrupt.id, dialog_kind(interrupt)[:3])


def request_view(interrupt: Interrupt, message_id: str | None, directory: str) -> Json:
    """Describe an interrupt for its dialog. `message_id` identifies the message with the tool call, if any."""
    tool = {"tool": {"messageID": message_id, "callID": interrupt.call_id}} if message_id else {}
    head = {"id": request_id(interrupt), "sessionID": interrupt.session_id, **tool}
    if interrupt.takes_reply:
        return {**head, "questions": [{**interrupt.arguments, "header": interrupt.node, "custom": True}]}
    name = display_name(interrupt.tool, interrupt.arguments) if interrupt.tool else interrupt.message
    metadata: Json = {"agent": interrupt.node, "tool": interrupt.tool, "input": interrupt.arguments}
    if name in ("edit", "write") and interrupt.preview:
        name = "edit"
        metadata |= {"filepath": interrupt.preview[0].path, "diff": patch_of(interrupt.preview, directory)}
    elif name == "edit":
        metadata["filepath"] = interrupt.arguments["filePath"]
    elif interrupt.tool and interrupt.asking_session_id != interrupt.session_id:
        # The dialog relies on the call above it to show the arguments, but a member's call is on another screen.
        name = f"{name} {as_text(interrupt.arguments)}"
    if interrupt.reason:
        metadata["reason"] = metadata["description"] = interrupt.reason
    condition = f" where {interrupt.rule}" if interrupt.rule else ""
    always = (
        [f"every call of {interrupt.tool} by {interrupt.node}{condition} in this session"] if interrupt.grant else []
    )
    patterns = [as_text(interrupt.arguments)]
    return {**head, "permission": name, "patterns": patterns, "metadata": metadata, "always": always}


def reply_event(closed: Interrupt) -> OpenCodeEvent:
    ids = {"sessionID": closed.session_id, "requestID": request_id(closed)}
    answer = closed.answer if closed.status == "approved" else None
    if not closed.takes_reply:
        reply = "reject" if answer is None else "always" if answer.for_session else "once"
        return "permission.replied", {**ids, "reply": reply}
    match answer and answer.value:
        case None:
            return "question.rejected", ids
        case [*values]:
            return "question.replied", {**ids, "answers": [list(map(as_text, values))]}
        case value:
            return "question.replied", {**ids, "answers": [[as_text(value)]]}
