"""Writes a remote run's events into our transcript, and into the thread that is sent back next time."""

from __future__ import annotations

import logging
from typing import Any, cast

import jsonpatch
from ag_ui import core as ag
from jsonpointer import JsonPointerException

from agentpool.ids import new_id
from agentpool.messages import Outcome, ToolCall, ToolResult, as_json, parsed
from agentpool.nodes.external.agui.thread import AguiRemoteThread
from agentpool.nodes.external.calls import open_calls, record_call
from agentpool.nodes.external.remote.questions import new_call
from agentpool.nodes.turn import Turn

logger = logging.getLogger(__name__)

_CALLS = "calls"


class AguiEventReader:
    def __init__(self, turn: Turn, thread: AguiRemoteThread, rejected: set[str]) -> None:
        """`rejected` holds our ids of the calls that were refused just before this run."""
        self._turn = turn
        self._thread = thread
        self._rejected = rejected
        self._call_ids: dict[str, str] = dict(turn.recall(_CALLS) or {})
        """Ours, by the remote's."""
        self._unrecorded: dict[str, ag.ToolCall] = {}
        self._writing: dict[tuple[str, str], Any] = {}
        """This run's messages, by role and id."""
        self._latest: dict[str, str] = {}
        """By role, the id that a chunk without one belongs to."""
        self._speaking: ag.AssistantMessage | None = None
        """The message whose text is in the transcript's draft."""

    def read(self, event: ag.BaseEvent) -> None:
        match event:
            case ag.TextMessageContentEvent() | ag.TextMessageChunkEvent():
                self._say(self._message("assistant", event.message_id, event.subagent_run_id), event.delta or "")
            case ag.TextMessageEndEvent(subagent_run_id=str()):  # whole, since subagents may speak at once
                if said := self._writing.get(("assistant", event.message_id)):
                    self._turn.transcript.add_reasoning(f"{said.content or ''}\n")
            case ag.ReasoningMessageContentEvent() | ag.ReasoningMessageChunkEvent():
                self._message("reasoning", event.message_id, event.subagent_run_id).content += event.delta or ""
                self._turn.transcript.add_reasoning(event.delta or "")
            case ag.ReasoningEncryptedValueEvent():
                self._keep_encrypted(event)
            case ag.ToolCallStartEvent() | ag.ToolCallArgsEvent() | ag.ToolCallChunkEvent():
                self._extend_call(event)
            case ag.ToolCallEndEvent():
                self._record(event.tool_call_id)
            case ag.ToolCallResultEvent():
                self._finish_call(event)
            case ag.MessagesSnapshotEvent():
                self._replace_messages(event.messages)
            case ag.StateSnapshotEvent():
                self._set_state(event.snapshot)
            case ag.StateDeltaEvent():
                self._patch_state(event.model_dump(mode="json", by_alias=True)["delta"])
            case _:
                pass

    def record_calls(self) -> None:
        """Those that came in chunks have no end of their own."""
        for call_id in list(self._unrecorded):
            self._record(call_id)

    def open_call(self, remote_id: str | None) -> ToolCall | None:
        ours = self._call_ids.get(remote_id or "")
        return next((call for call in open_calls(self._turn.transcript) if call.id == ours), None)

    def _message(self, role: str, message_id: str | None, subagent: str | None) -> Any:
        self._latest[role] = message_id = message_id or self._latest.get(role) or new_id("msg")
        if (message := self._writing.get((role, message_id))) is None:
            if role == "reasoning":
                message = ag.ReasoningMessage(id=message_id, content="", subagent_run_id=subagent)
            else:
                message = ag.AssistantMessage(id=message_id, subagent_run_id=subagent)
            self._writing[role, message_id] = message
            self._thread.messages.append(message)
        return message

    def _say(self, message: ag.AssistantMessage, text: str) -> None:
        message.content = (message.content or "") + text
        if text and message.subagent_run_id is None:
            if self._speaking and self._speaking.id != message.id:
                self._turn.transcript.finish_message()
            self._speaking = message
            self._turn.transcript.add_text(text)

    def _extend_call(self, event: ag.ToolCallStartEvent | ag.ToolCallArgsEvent | ag.ToolCallChunkEvent) -> None:
        self._latest["tool"] = call_id = event.tool_call_id or self._latest.get("tool", "")
        if call_id not in self._unrecorded and not isinstance(event, ag.ToolCallArgsEvent) and event.tool_call_name:
            call = ag.ToolCall(id=call_id, function=ag.FunctionCall(name=event.tool_call_name, arguments=""))
            self._unrecorded[call_id] = call
            message = self._message("assistant", event.parent_message_id or call_id, event.subagent_run_id)
            message.tool_calls = [*(message.tool_calls or ()), call]
        if call_id in self._unrecorded and not isinstance(event, ag.ToolCallStartEvent):
            self._unrecorded[call_id].function.arguments += event.delta or ""

    def _record(self, remote_id: str) -> None:
        remote = self._unrecorded.pop(remote_id, None)
        if remote is None or self.open_call(remote_id):  # a resumed run may tell of its call again
            return
        call = new_call(remote.function.name, _arguments_in(remote.function.arguments))
        self._call_ids[remote_id], self._speaking = call.id, None
        self._turn.remember(_CALLS, self._call_ids)
        record_call(self._turn.transcript, call)

    def _finish_call(self, event: ag.ToolCallResultEvent) -> None:
        self._record(event.tool_call_id)
        fields = event.model_dump(include={"tool_call_id", "content", "subagent_run_id", "metadata"})
        self._thread.messages.append(ag.ToolMessage(id=event.message_id, **fields))
        if call := self.open_call(event.tool_call_id):
            content = event.content
            if not isinstance(content, str):
                content = "\n".join(p.text if isinstance(p, ag.TextPart) else f"[{p.type}]" for p in content)
            failed = (event.metadata or {}).get("outcome") == "failed"
            outcome: Outcome = "rejected" if call.id in self._rejected else "failed" if failed else "success"
            self._turn.transcript.finish_message()
            self._speaking = None
            content = self._turn.run.host.redact(as_json(content))
            self._turn.transcript.add_result(ToolResult(call.id, call.name, content, outcome))

    def _keep_encrypted(self, event: ag.ReasoningEncryptedValueEvent) -> None:
        if event.subtype == "message":
            known = self._writing.get(("assistant", event.entity_id))
            holders = [known or self._message("reasoning", event.entity_id, event.subagent_run_id)]
        else:
            calls = (call for m in self._thread.messages if m.role == "assistant" for call in m.tool_calls or ())
            holders = [call for call in calls if call.id == event.entity_id]
        for holder in holders:
            holder.encrypted_value = event.encrypted_value

    def _replace_messages(self, messages: list[ag.Message]) -> None:
        self._thread.messages = [message for message in messages if message.role != "activity"]
        self._writing = {(message.role, message.id): message for message in self._thread.messages}
        draft = self._speaking
        if draft and not any(
            m.role == "assistant" and (m.id == draft.id or m.content == draft.content) for m in messages
        ):
            self._turn.transcript.retract()
            self._speaking = None

    def _set_state(self, state: Any) -> None:
        if state != state_of(self._turn):
            self._turn.set_state(state)

    def _patch_state(self, patch: list[Any]) -> None:
        try:
            self._set_state(cast(Any, jsonpatch).apply_patch(state_of(self._turn), patch))
        except (jsonpatch.JsonPatchException, JsonPointerException, TypeError):
            logger.warning("%s sent a change that does not fit the state, and it was left out", self._turn.node.name)


def state_of(turn: Turn) -> Any:
    return {} if turn.run.state is None else turn.run.state


def _arguments_in(text: str) -> dict[str, Any]:
    arguments = parsed(text or "{}")
    return cast(dict[str, Any], arguments) if isinstance(arguments, dict) else {"input": text}
