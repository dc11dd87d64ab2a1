"""Runs an agent's tool calls: each only as `tools.policy` decides, and none twice unless its tool is idempotent."""

from __future__ import annotations

import itertools
import logging
import os
import traceback
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from pydantic_ai import (
    Agent,
    ApprovalRequired,
    CallDeferred,
    ModelRetry,
    RunContext,
    Tool,
    ToolDefinition,
    ToolDenied,
)
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import ToolFailed, ToolFailedError, ToolRetryError
from pydantic_ai.messages import ToolCallPart, ToolReturnPart

from agentpool.agents.approvals import CallApprovals
from agentpool.agents.tool_outputs import OutputEditor, with_model_files
from agentpool.cancellation import TOOL_GRACE, Overdue, run_with_deadline
from agentpool.errors import AgentPoolError, shortened
from agentpool.interrupts import Answer, InterruptKind
from agentpool.manifest.approvals import ApprovalRules
from agentpool.messages import FileChange, Message, Passage, ToolCall, ToolKind, ToolResult, as_json, as_text
from agentpool.models import message_conversion
from agentpool.models.resilience import RequestAttempts
from agentpool.nodes.contexts import AgentContext, DelegationService, running_call
from agentpool.nodes.node import Turn
from agentpool.nodes.turn import Suspended
from agentpool.requests import Caller
from agentpool.store.memories import UserMemory
from agentpool.threads import FunctionExecutor
from agentpool.tools.policy import tool_caller

logger = logging.getLogger(__name__)

OUTCOME_UNKNOWN = (
    "The server stopped while this call was running, and the call was not repeated. "
    "Its outcome is unknown: it may or may not have taken effect."
)


class ToolExecutor(AgentContext):
    """Runs the tool calls of one turn, a model response at a time. Tools receive it as `ctx.deps`."""

    def __init__(
        self, turn: Turn, delegates: Sequence[str], tools: Sequence[Tool[Any]], rules: Sequence[ApprovalRules]
    ) -> None:
        """`rules` are the agent's own, which apply to all its tools."""
        super().__init__(turn, DelegationService(turn, delegates))
        self.output_tools: set[str] = set()
        """The tools through which the model gives its answer. Their calls are not stored."""
        self.approvals = CallApprovals(turn, tools, rules)
        self.attempts = RequestAttempts()
        """The attempts at the current model request."""
        self.in_model_request = False
        """Whether an error raised now comes from a model request."""
        self.memory: AbstractCapability[Any] = AbstractCapability()
        self.user_memories: Sequence[UserMemory] | None = None
        """The caller's memories as the turn began, or None if this turn may not use them."""
        self.preface: str | None = None
        """Shown to the model before the conversation, as the user's data, and not kept in the session."""
        self.notes: list[str] = []
        """Shown after the preface, such as that the user has declined a sign-in."""
        self._metadata = {tool.name: tool.metadata or {} for tool in tools}
        self._calls: dict[str, ToolCall] = {}  # of the current response, by the provider's id
        self._results: dict[str, ToolResult] = {}
        self._idempotent_ids: set[str] = set()
        self._result_details: dict[str, dict[str, Any]] = {}

    def __getitem__(self, part: ToolCallPart | ToolReturnPart | RunContext[Any]) -> ToolCall:
        return self._calls[part.tool_call_id or ""]

    @property
    def turn(self) -> Turn:
        return self._turn

    @property
    def current_call(self) -> ToolCall:
        """The call that the current task is running."""
        return next(call for call in self._calls.values() if call.id == running_call.get()[0])

    def dialog(self, ctx: RunContext[Any]) -> TurnDialog:
        """The means for an MCP server to ask the user, within the call of `ctx` if it has one."""
        return TurnDialog(self._turn, self._calls.get(ctx.tool_call_id or ""), self.notes)

    def add_result_details(
        self, *, changes: tuple[FileChange, ...] = (), exit_code: int | None = None, sources: tuple[Passage, ...] = ()
    ) -> None:
        """Add details to the current call's result. Clients see them, and the model does not."""
        self._result_details[self.current_call.id] = {"changes": changes, "exit_code": exit_code, "sources": sources}

    def call_to_preview(self, ctx: RunContext[Any]) -> ToolCall | None:
        """The call whose arguments are being validated, if a person is about to be asked to approve it."""
        call = self[ctx]
        if call.id in self._results or self._turn.journal.has_started(call.id):
            return None
        return call if self.approvals.will_ask(call, ctx.tools[call.name]) else None

    def describe(self, call: ToolCall) -> ToolCall:
        """Fill in the call's kind and paths, from `kind`, `path_argument` and `root` in its tool's metadata."""
        metadata, run = self._metadata.get(call.name, {}), self._turn.run
        kind, path = metadata.get("kind"), call.arguments.get(metadata.get("path_argument", ""))
        folder = metadata.get("root") or run.session.cwd or run.host.manifest.folder
        paths = (os.path.normpath(Path(folder, path)),) if isinstance(path, str) else ()
        return replace(call, kind=kind if kind in get_args(ToolKind) else "other", paths=paths)

    def begin(self, response: Message) -> None:
        """Make this the current response."""
        self._calls = {message_conversion.provider_id(call): call for call in response.calls}

    def resume(self) -> Message | None:
        """If the turn's last response has calls without a result, make it the current one and return it."""
        own = self._turn.transcript.own_messages
        self._results = {result.call_id: result for message in own for result in message.results}
        last = next((message for message in reversed(own) if message.role == "assistant"), None)
        if last is None or all(call.id in self._results for call in last.calls):
            return None
        # The transcript shows the arguments that really run; the approval keeps the model's.
        parts = tuple(self._as_approved(part) if isinstance(part, ToolCall) else part for part in last.parts)
        if parts != last.parts:
            self._turn.transcript.revise(last := replace(last, parts=parts))
        self.begin(last)
        return last

    def finish(self, part: ToolReturnPart) -> None:
        """Write a call's result to the transcript, unless it is there already."""
        if (call := self._calls.get(part.tool_call_id)) and call.id not in self._results:
            if part.outcome != "success" and isinstance(part.content, str):
                part.content = self._output_editor().edit_text(part.content)  # in place, so the model gets it too
            details = self._result_details.pop(call.id, {})
            self._results[call.id] = replace(message_conversion.stored_result(call, part), **details)
            self._turn.transcript.add_result(self._results[call.id], idempotent=call.id in self._idempotent_ids)

    async def execute(
        self, part: ToolCallPart, tool: ToolDefinition, run: Callable[[], Awaitable[Any]], *, approved: bool
    ) -> Any:
        """Run a call, or give the outcome that it had before the run paused or crashed."""
        turn, call = self._turn, self[part]
        if result := self._results.get(call.id):
            if result.outcome != "success":
                raise ToolFailed(as_text(result.content))
            return message_conversion.result_content(result)
        if turn.journal.has_started(call.id):
            raise ToolFailed(OUTCOME_UNKNOWN)
        if (permission := await self.approvals.permit(call, tool)) is None:
            raise CallDeferred
        if isinstance(permission, ToolDenied):
            return permission
        if (tool.metadata or {}).get("idempotent"):
            self._idempotent_ids.add(call.id)
        else:
            turn.journal.record_start(call.id)
            await turn.run.log.sync()
        call_token = running_call.set((call.id, itertools.count()))
        caller_token = tool_caller.set(self.caller)
        try:
            output = await self._run_with_timeout(call, run)
            if isinstance(output, ToolDenied):
                return output
            output = with_model_files(output, turn.run.host.manifest.limits.max_file_size)
            return self._output_editor(call.kind).edit(output)
        except (Suspended, ApprovalRequired) as pause:
            turn.journal.record_start(call.id, False)  # the tool paused itself, and expects to be called again
            if isinstance(pause, Suspended):
                raise CallDeferred from None
            if approved:  # no one would be asked, and the run would wait for ever
                raise ToolFailed(f"{call.name} asked for an approval again after it had one.") from None
            raise
        except (ModelRetry, ToolFailed, ToolRetryError, ToolFailedError):
            raise
        except (Exception, SystemExit) as error:
            raise ToolFailed(self._log_failure(call, error)) from error
        finally:
            tool_caller.reset(caller_token)
            running_call.reset(call_token)

    def _as_approved(self, call: ToolCall) -> ToolCall:
        edited = self.approvals.edited_arguments(call)
        return call if edited is None else self.describe(replace(call, arguments=edited))

    async def _run_with_timeout(self, call: ToolCall, run: Callable[[], Awaitable[Any]]) -> Any:
        name, seconds = f"{self._turn.node.name}.{call.name}", self._turn.run.host.manifest.limits.tool_timeout
        with Agent.using_thread_executor(FunctionExecutor(name)):
            if call.kind == "delegate":
                return await run()
            with suppress(Overdue):
                return await run_with_deadline(run, name, seconds, TOOL_GRACE)
        raise ToolFailed(f"The call was given up after {seconds:g} s. It may or may not have taken effect.")

    def _output_editor(self, kind: ToolKind | None = None) -> OutputEditor:
        """The editor for a result. A file's text is not redacted, as the model could write the placeholders back."""
        host = self._turn.run.host
        return OutputEditor(host.manifest.limits.max_tool_output, str if kind in ("read", "search") else host.redact)

    def _log_failure(self, call: ToolCall, error: BaseException) -> str:
        """Log a tool's exception, and return the message for the model."""
        text = str(error) if isinstance(error, AgentPoolError) else f"{type(error).__name__}: {error}"
        text = self._turn.run.host.redact(shortened(text))
        frame = traceback.extract_tb(error.__traceback__)[-1]
        details = error if logger.isEnabledFor(logging.DEBUG) else None
        logger.warning(
            "Tool %s failed at %s:%s: %.2000s", call.name, frame.filename, frame.lineno, text, exc_info=details
        )
        return text


@dataclass(frozen=True, slots=True)
class TurnDialog:
    """Lets an MCP server put questions and sign-ins to a turn's user. It implements `tools.mcp_dialog.UserDialog`."""

    turn: Turn
    call: ToolCall | None
    notes: list[str]

    @property
    def caller(self) -> Caller:
        return self.turn.run.caller

    @property
    def call_id(self) -> str | None:
        return self.call and self.call.id

    def ask(self, key: str, kind: InterruptKind, arguments: dict[str, Any], interrupt_id: str | None = None) -> Answer:
        arguments = as_json({"options": [], "multiple": False} | arguments)
        call, message = self.call and replace(self.call, arguments=arguments), arguments["question"]
        answer = self.turn.ask(key, message, kind=kind, call=call, arguments=arguments, interrupt_id=interrupt_id)
        if answer is None:
            raise Suspended
        return answer

    def recall(self, key: str) -> Any:
        return self.turn.recall(key)

    def remember(self, key: str, value: Any) -> None:
        self.turn.remember(key, value)

    def tell_model(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)
