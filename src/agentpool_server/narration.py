"""For clients that have no notion of children or of approvals: both, in plain words."""

from __future__ import annotations

import json
import re

from agentpool.events import Event, ReasoningDelta, SpawnSessionEnd, SpawnSessionStart, TextDelta, ToolCallStarted
from agentpool.interrupts import Interrupt

# Chat UIs take what looks like a tag for markup or for reasoning, and hide it with what follows.
_TAG_START = re.compile(r"<(?=[A-Za-z/!?|])")


class PlainTextNarrator:
    """Tells what the members and subagents of one session do, as running text."""

    def __init__(self, session_id: str) -> None:
        self._session_id = session_id
        self._names: dict[str, str] = {}
        self._speaking: str | None = None

    def tell(self, event: Event) -> str:
        """More text for this event, or none."""
        match event:
            case SpawnSessionStart():
                self._names[event.child_session_id] = event.node
            case SpawnSessionEnd(status="failed") if event.error:
                return self._line(event.child_session_id, f"failed: {event.error.message}")
            case _ if event.session_id == self._session_id:
                pass
            case TextDelta() | ReasoningDelta():
                if self._speaking == (speech := f"{event.type} {event.message_id}"):
                    return event.text
                line = self._line(event.session_id, event.text)
                self._speaking = speech
                return line
            case ToolCallStarted():
                return self._line(event.session_id, f"calls {event.name}")
            case _:
                pass
        return ""

    def _line(self, session_id: str, text: str) -> str:
        gap = "" if self._speaking is None else "\n\n"
        self._speaking = ""
        return f"{gap}[{self._names.get(session_id, 'member')}] {text}"


def describe(interrupt: Interrupt) -> str:
    """What is asked, on one line, with the arguments and the id that an answer needs."""
    if interrupt.kind == "question":
        return f"{interrupt.node} asks: {_question(interrupt)} (question {interrupt.id})"
    if interrupt.tool is None:
        return f"{interrupt.message} ({interrupt.id})"
    arguments = json.dumps(interrupt.arguments, ensure_ascii=False)
    if not arguments.isprintable():  # nothing may hide from, or reorder the text for, the person who decides
        arguments = json.dumps(interrupt.arguments)
    arguments = _TAG_START.sub(r"\\u003c", arguments)
    return f"{interrupt.node} wants to run {interrupt.tool} with {arguments} (approval {interrupt.id})"


def numbered_options(question: Interrupt) -> list[tuple[int, str]]:
    """Each option in words, with the number by which a reply may choose it."""
    options = enumerate(question.arguments.get("options", ()), 1)
    return [(number, ": ".join(filter(None, [it["label"], it["description"]]))) for number, it in options]


def _question(asked: Interrupt) -> str:
    options = [f"[{number}] {option}" for number, option in numbered_options(asked)]
    words = " ".join([asked.message, *options]).split()
    return _TAG_START.sub("< ", "".join(letter for letter in " ".join(words) if letter.isprintable()))
