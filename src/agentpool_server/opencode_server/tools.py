"""A tool call in the form that OpenCode's view of that tool reads."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Self

from agentpool.events import ToolCallStarted
from agentpool.messages import ToolResult, as_text
from agentpool_server.opencode_server.views import Json, patch_of, present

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
