"""Sessions, failures, usage and file changes as OpenCode words them. Its objects omit a field rather than send null.

A tool call in the form that OpenCode's view of that tool reads.

Interrupts as OpenCode's two dialogs: a question is a question, and everything else asks for permission.
"""

from __future__ import annotations

import difflib
import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Self

from agentpool.errors import Failure
from agentpool.events import PlanEntry, ToolCallStarted
from agentpool.interrupts import Interrupt
from agentpool.messages import FileChange, ToolResult, Usage, as_text
from agentpool.records import Session
from agentpool.service import lines_of

Json = dict[str, Any]
News = tuple[str, Json]
"""An event's type and properties."""

VERSION = "1.19.5"
"""The release of OpenCode whose API this is."""
PROVIDER = PROJECT = "agentpool"
OWN_MODEL = "own"

ABORTED: Json = {"name": "MessageAbortedError", "data": {"message": "The run was cancelled."}}


def present(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def milliseconds(time: datetime) -> int:
    return int(time.timestamp() * 1000)


def message_id(own_id: str) -> str:
    """Clients of other protocols choose ids that OpenCode would not accept."""
    if re.fullmatch(r"msg\w*", own_id, re.ASCII):
        return own_id
    return f"msg_{hashlib.sha256(own_id.encode()).hexdigest()[:32]}"


def renamed(own_id: str, prefix: str) -> str:
    return f"{prefix}_{own_id.partition('_')[2]}"


def session_view(session: Session, directory: str) -> Json:
    """`directory` stands in for the folder of a session that has none."""
    untitled = f"@{session.node} subagent" if session.parent_id else "New session"
    return present(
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


def session_news(kind: str, view: Json) -> News:
    return f"session.{kind}", {"sessionID": view["id"], "info": view}


def error_view(failure: Failure) -> Json:
    if not failure.code.startswith("model_"):
        return {"name": "UnknownError", "data": {"message": failure.message}}
    passing = failure.code in ("model_unavailable", "model_rate_limited")
    return {"name": "APIError", "data": {"message": failure.message, "isRetryable": passing}}


def usage_view(usage: Usage) -> Json:
    """OpenCode adds its counts up, whereas our totals include what was cached and reasoned."""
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


def diff_news(session_id: str, changes: Iterable[FileChange], directory: str) -> News:
    return "session.diff", {"sessionID": session_id, "diff": [diff_view(change, directory) for change in changes]}


# The tools that have a view of their own, and the argument without which that view stays empty.
_SUBJECTS = {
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


def shown_name(name: str, arguments: Json) -> str:
    """A namesake of one of OpenCode's tools gets the plain view, which shows all its arguments."""
    return f"{name}_tool" if name in _SUBJECTS and _SUBJECTS[name] not in arguments else name


@dataclass(frozen=True, slots=True)
class OpenCodeToolCall:
    id: str
    message_id: str
    name: str
    input: Json
    started: int
    child: str | None = None

    @classmethod
    def of(cls, call: ToolCallStarted, started: int) -> Self:
        name, arguments = call.name, call.arguments
        if call.kind == "delegate":
            agent = arguments.get("agent", name.removeprefix("ask_"))
            return cls.task(
                call.call_id, call.message_id, as_text(agent), as_text(arguments.get("prompt", "")), started
            )
        if call.kind == "question":
            name, arguments = "question", {"questions": [arguments]}
        return cls(call.call_id, call.message_id, shown_name(name, arguments), arguments, started)

    @classmethod
    def task(cls, call_id: str, message_id: str, agent: str, prompt: str, started: int) -> Self:
        description = _line(prompt) or agent
        return cls(
            call_id, message_id, "task", {"subagent_type": agent, "description": description, "prompt": prompt}, started
        )

    def leading_to(self, child: str) -> Self:
        return replace(self, child=child)

    @property
    def title(self) -> str:
        return _line(as_text(self.input.get(_SUBJECTS.get(self.name, ""), self.input)))

    def running(self) -> Json:
        return self._state("running", None, title=self.title)

    def failed(self, error: str, ended: int) -> Json:
        return self._state("error", ended, error=error)

    def finished(self, result: ToolResult, ended: int, directory: str) -> Json:
        output = as_text(result.content)
        if result.outcome == "rejected":
            return self.failed(f"{output} (rejected permission)", ended)  # by these words the view strikes it out
        if result.outcome == "failed" and result.exit_code is None:  # a command that ran shows its output either way
            return self.failed(output, ended)
        return self._state("completed", ended, self._details(result, directory), title=self.title, output=output)

    def _state(self, status: str, ended: int | None, details: Json | None = None, **fields: Any) -> Json:
        metadata = present(sessionId=self.child) | (details or {})
        time = present(start=self.started, end=ended)
        return {"status": status, "input": self.input, "metadata": metadata, "time": time, **fields}

    def _details(self, result: ToolResult, directory: str) -> Json:
        match self.name:
            case "bash":
                return present(output=as_text(result.content), exit=result.exit_code)
            case "edit":
                return present(diff=patch_of(result.changes, directory) or None)
            case "write":
                return {"diagnostics": {}}  # without them, the view leaves out what was written
            case "todowrite":
                return {"todos": self.input["todos"]}
            case "question":
                return {"answers": [[as_text(result.content).removeprefix("The user answered: ")]]}
            case _:
                return {}


def _line(text: str) -> str:
    line = " ".join(text[:200].split())
    return line if len(line) <= 80 else f"{line[:79]}…"


def dialog_of(asked: Interrupt) -> str:
    return "question" if asked.kind == "question" else "permission"


def request_id(asked: Interrupt) -> str:
    return renamed(asked.id, dialog_of(asked)[:3])


def request_view(asked: Interrupt, message_id: str | None, directory: str) -> Json:
    """`message_id` is that of the message with the call, if there is one."""
    tool = {"tool": {"messageID": message_id, "callID": asked.call_id}} if message_id else {}
    head = {"id": request_id(asked), "sessionID": asked.session_id, **tool}
    if asked.kind == "question":
        return {**head, "questions": [{**asked.arguments, "header": asked.node, "custom": True}]}
    name = shown_name(asked.tool, asked.arguments) if asked.tool else asked.message
    metadata: Json = {"agent": asked.node, "tool": asked.tool, "input": asked.arguments}
    if name in ("edit", "write") and asked.preview:
        name = "edit"
        metadata |= {"filepath": asked.preview[0].path, "diff": patch_of(asked.preview, directory)}
    elif name == "edit":
        metadata["filepath"] = asked.arguments["filePath"]
    elif asked.tool and asked.asking_session_id != asked.session_id:
        # The dialog leaves the arguments to the call above it, and a member's call is on another screen.
        name = f"{name} {as_text(asked.arguments)}"
    always = [f"every call of {asked.tool} by {asked.node} in this session"] if asked.tool else []
    return {**head, "permission": name, "patterns": [as_text(asked.arguments)], "metadata": metadata, "always": always}


def closing_news(closed: Interrupt) -> News:
    named = {"sessionID": closed.session_id, "requestID": request_id(closed)}
    answer = closed.answer if closed.status == "approved" else None
    if closed.kind != "question":
        reply = "reject" if answer is None else "always" if answer.for_session else "once"
        return "permission.replied", {**named, "reply": reply}
    match answer and answer.value:
        case None:
            return "question.rejected", named
        case [*values]:
            return "question.replied", {**named, "answers": [list(map(as_text, values))]}
        case value:
            return "question.replied", {**named, "answers": [[as_text(value)]]}
