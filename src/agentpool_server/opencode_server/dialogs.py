"""Interrupts as OpenCode's two dialogs: a question is a question, and everything else asks for permission."""

from __future__ import annotations

from agentpool.interrupts import Interrupt
from agentpool.messages import as_text
from agentpool_server.opencode_server.tools import shown_name
from agentpool_server.opencode_server.views import Json, News, patch_of, renamed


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
