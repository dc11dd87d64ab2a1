"""The rules for an agent's tool calls: a gated one never runs unasked, and none runs twice unless that is safe."""

from __future__ import annotations

import asyncio
import itertools
import logging
import os
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

from pydantic_ai import (
    ApprovalRequired,
    CallDeferred,
    DeferredToolRequests,
    DeferredToolResults,
    ModelRetry,
    RunContext,
    Tool,
    ToolDefinition,
    ToolDenied,
)
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import ToolFailed, ToolFailedError, ToolRetryError
from pydantic_ai.messages import ModelResponse, ToolCallPart, ToolReturnPart
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.toolsets import AbstractToolset
from pydantic_graph import GraphRunContext

from agentpool.errors import AgentPoolError
from agentpool.ids import new_id
from agentpool.messages import FileChange, Message, ToolCall, ToolKind, ToolResult, as_json, as_text, well_formed
from agentpool.models import message_conversion
from agentpool.models.resilience import RequestAttempts
from agentpool.nodes.budgets import clip, edit_result
from agentpool.nodes.contexts import AgentContext, DelegationService, running_call
from agentpool.nodes.node import Suspended, Turn
from agentpool.tools.callers import acting_for
from agentpool.tools.policy import refusal

logger = logging.getLogger(__name__)

OUTCOME_UNKNOWN = (
    "The server stopped while this call was running, and the call was not repeated. "
    "Its outcome is unknown: it may or may not have taken effect."
)


class ToolExecutor(AgentContext):
    """The tool calls of the response that an agent is working on."""

    graph: GraphRunContext[Any, Any]
    """That of pydantic-ai's run, once it has begun. A weak proxy, since the run holds this object."""

    def __init__(self, turn: Turn, delegates: Sequence[str], tools: Sequence[Tool[Any]]) -> None:
        super().__init__(turn, DelegationService(turn, delegates))
        self._calls: dict[str, ToolCall] = {}
        self._results: dict[str, ToolResult] = {}
        self.output_tools: set[str] = set()
        """The tools through which the model gives its answer. Their calls are not stored."""
        self._metadata = {tool.name: tool.metadata or {} for tool in tools}
        self._details: dict[str, dict[str, Any]] = {}
        self.previews: dict[str, tuple[FileChange, ...]] = {}
        """What calls would change, by their ids, for their approvals to show."""
        self.attempts = RequestAttempts()
        """At the request that is under way."""
        self.is_asking = False
        """Whether an error would now be that of a model request."""
        self.memory: AbstractCapability[Any] = AbstractCapability()

    @property
    def turn(self) -> Turn:
        return self._turn

    @property
    def running(self) -> ToolCall:
        """The call whose tool asks."""
        return next(call for call in self._calls.values() if call.id == running_call.get()[0])

    def report(self, *, changes: tuple[FileChange, ...] = (), exit_code: int | None = None) -> None:
        """Add what only clients see to the result of the running call."""
        self._details[self.running.id] = {"changes": changes, "exit_code": exit_code}

    def pending(self, provider_id: str | None) -> ToolCall | None:
        """The call with this id, unless it has begun or was rejected before the run paused or crashed."""
        call = self._calls[provider_id or ""]
        answer = self._turn.answer(call.id)
        settled = (
            call.id in self._results or self._turn.recall(f"{call.id}.started") or (answer and not answer.approved)
        )
        return None if settled else call

    def describe(self, call: ToolCall) -> ToolCall:
        """Add the `kind` in its tool's metadata, and the path in the argument that `path_argument` there names."""
        metadata, run = self._metadata.get(call.name, {}), self._turn.run
        kind, name = metadata.get("kind"), call.arguments.get(metadata.get("path_argument", ""))
        folder = metadata.get("root") or run.session.cwd or run.host.manifest.folder
        paths = (os.path.normpath(Path(folder, name)),) if isinstance(name, str) else ()
        return replace(call, kind=kind if kind in get_args(ToolKind) else "other", paths=paths)

    def __getitem__(self, part: ToolCallPart | ToolReturnPart) -> ToolCall:
        return self._calls[part.tool_call_id]

    def begin(self, message: Message) -> None:
        self._calls = {message_conversion.provider_id(call): call for call in message.calls}

    def resume(self) -> Message | None:
        """Take up the turn's last response, and return it, if some of its calls have no result yet."""
        own = self._turn.transcript.own
        self._results = {result.call_id: result for message in own for result in message.results}
        last = next((message for message in reversed(own) if message.role == "assistant"), None)
        if last is None or all(call.id in self._results for call in last.calls):
            return None
        # The transcript shows what really runs; the approval keeps what the model had asked for.
        parts = tuple(self._as_approved(part) if isinstance(part, ToolCall) else part for part in last.parts)
        if parts != last.parts:
            self._turn.transcript.revise(last := replace(last, parts=parts))
        self.begin(last)
        return last

    def finish(self, part: ToolReturnPart) -> None:
        if (call := self._calls.get(part.tool_call_id)) and call.id not in self._results:
            if part.outcome != "success" and isinstance(part.content, str):
                part.content = self._fit(None, part.content)  # in place, so that the model sees no more
            self._results[call.id] = replace(message_conversion.result_of(call, part), **self._details.pop(call.id, {}))
            self._turn.transcript.add_result(self._results[call.id])

    def verdict(self, part: ToolCallPart, tool: ToolDefinition, raised: Mapping[str, Any]) -> bool | ToolDenied | None:
        """Whether a gated call may run, or None if that has yet to be answered.

        `raised` is the metadata of the tool's own `ApprovalRequired`, if it raised one.
        """
        turn, call = self._turn, self[part]
        if refused := refusal(self.caller, tool):  # no one is asked about a call that cannot run
            return ToolDenied(refused)
        message = f"{turn.node.name} wants to run {call.name}."
        preview = self.previews.get(call.id, ())
        role = raised.get("approver_role", (tool.metadata or {}).get("approver_role"))
        if "approver_role" in raised and not (isinstance(role, str) and role):
            return ToolDenied(f"{call.name} cannot be approved: its approver_role {role!r} is not the name of a role.")
        if (given := turn.answer(call.id)) is None:
            turn.remember(f"{call.id}.role", role)
        elif given.approved and "approver_role" in raised and role != turn.recall(f"{call.id}.role"):
            # The approver changed the arguments, or what the tool goes by has changed since it asked.
            return ToolDenied(f"The call did not run: it now needs an approval by the role {role}. Call again to ask.")
        answer = turn.ask(call.id, message, kind="approval", call=call, preview=preview, approver_role=role)
        return answer and (answer.approved or ToolDenied(answer.refusal))

    async def execute(self, part: ToolCallPart, tool: ToolDefinition, run: Callable[[], Awaitable[Any]]) -> Any:
        turn, call = self._turn, self[part]
        if result := self._results.get(call.id):  # it finished before the run paused or crashed
            if result.outcome != "success":
                raise ToolFailed(as_text(result.content))
            return message_conversion.content_of(result)
        if (answer := turn.answer(call.id)) and not answer.approved:  # the tool may have lost its gate since
            return ToolDenied(answer.refusal)
        started = f"{call.id}.started"
        if turn.recall(started):
            raise ToolFailed(OUTCOME_UNKNOWN)
        if refused := refusal(self.caller, tool):
            return ToolDenied(refused)
        if not (tool.metadata or {}).get("idempotent"):
            turn.remember(started, True)
            await turn.run.log.sync()
        token = running_call.set((call.id, itertools.count()))
        acting = acting_for.set(turn.run.caller)
        try:
            return edit_result(_sendable(await self._in_time(call, run)), partial(self._fit, call.kind))
        except (Suspended, ApprovalRequired) as pause:
            turn.remember(started, False)  # it chose to stop, and expects to be called again
            raise pause if isinstance(pause, ApprovalRequired) else CallDeferred() from None
        except (ModelRetry, ToolFailed, ToolRetryError, ToolFailedError):
            raise
        except (Exception, SystemExit) as error:
            raise ToolFailed(self._report(call, error)) from error
        finally:
            acting_for.reset(acting)
            running_call.reset(token)

    async def _in_time(self, call: ToolCall, run: Callable[[], Awaitable[Any]]) -> Any:
        seconds = None if call.kind == "delegate" else self._turn.run.host.manifest.limits.tool_timeout
        deadline = asyncio.timeout(seconds)
        try:
            async with deadline:
                return await run()
        except TimeoutError:
            if not deadline.expired():
                raise
        raise ToolFailed(f"The call was given up after {seconds:g} s. It may or may not have taken effect.")

    def _fit(self, kind: ToolKind | None, text: str) -> str:
        """What is kept of a tool's text. A file's is not redacted, or the blanks could be written back into it."""
        host = self._turn.run.host
        return clip(text if kind in ("read", "search") else host.redact(text), host.manifest.limits.max_tool_output)

    def _as_approved(self, call: ToolCall) -> ToolCall:
        answer = self._turn.answer(call.id)
        if answer is None or answer.arguments is None:
            return call
        return self.describe(replace(call, arguments=answer.arguments))

    def _report(self, call: ToolCall, error: BaseException) -> str:
        """Log a tool's error, and word it for the model."""
        text = str(error) if isinstance(error, AgentPoolError) else f"{type(error).__name__}: {error}"
        text = well_formed(self._turn.run.host.redact(text))
        frame = traceback.extract_tb(error.__traceback__)[-1]
        details = error if logger.isEnabledFor(logging.DEBUG) else None
        logger.warning("Tool %s failed at %s:%s: %s", call.name, frame.filename, frame.lineno, text, exc_info=details)
        return text


@dataclass
class ToolCallCapability(AbstractCapability[ToolExecutor]):
    """Puts `ToolExecutor` in charge of every tool of a pydantic-ai agent."""

    def calls_of(self, ctx: RunContext[ToolExecutor]) -> ToolExecutor:
        return ctx.deps

    async def after_model_request(
        self, ctx: RunContext[ToolExecutor], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        message_conversion.mend(response)
        if not response.tool_calls:
            return response
        self.calls_of(ctx).output_tools = {tool.name for tool in request_context.model_request_parameters.output_tools}
        # Some providers use one id for every call, and then no result can be paired with its own.
        earlier = [m for m in ctx.messages if isinstance(m, ModelResponse) and m is not response]
        used = {call.tool_call_id for message in earlier for call in message.tool_calls}
        parts = list(response.parts)
        for index, part in enumerate(parts):
            if isinstance(part, ToolCallPart):
                if part.tool_call_id in used:
                    parts[index] = replace(part, tool_call_id=new_id("call"))
                used.add(part.tool_call_id)
        return replace(response, parts=parts)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[ToolExecutor], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        calls, tools = self.calls_of(ctx), ctx.tools
        verdicts = {
            part.tool_call_id: calls.verdict(
                part, tools[part.tool_name], requests.metadata.get(part.tool_call_id) or {}
            )
            for part in requests.approvals
        }
        answered = {call_id: verdict for call_id, verdict in verdicts.items() if verdict is not None}
        return requests.build_results(approvals=answered) if answered else None

    async def wrap_tool_execute(
        self,
        ctx: RunContext[ToolExecutor],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: dict[str, Any],
        handler: Callable[[dict[str, Any]], Awaitable[Any]],
    ) -> Any:
        try:
            return await self.calls_of(ctx).execute(call, tool_def, lambda: handler(args))
        except ApprovalRequired:
            if ctx.tool_call_approved:  # nobody would be asked, and the run would wait for ever
                raise ToolFailed(f"{call.tool_name} asked for an approval again after it had one.") from None
            raise


@dataclass
class MemoryCapability(AbstractCapability[ToolExecutor]):
    """Stands in for each turn's memory: a capability given to one run has pydantic-ai arrange all of them anew."""

    async def prepare_model_request(
        self, ctx: RunContext[ToolExecutor], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        return await ctx.deps.memory.prepare_model_request(ctx, request_context)

    async def on_model_request_error(
        self, ctx: RunContext[ToolExecutor], *, request_context: ModelRequestContext, error: Exception
    ) -> ModelResponse:
        return await ctx.deps.memory.on_model_request_error(ctx, request_context=request_context, error=error)


@dataclass
class GateAll(AbstractCapability[ToolExecutor]):
    """Asks before every tool, wherever it comes from, but for those whose gates are settled."""

    settled: frozenset[str]

    def get_wrapper_toolset(self, toolset: AbstractToolset[ToolExecutor]) -> AbstractToolset[ToolExecutor]:
        return toolset.approval_required(lambda _ctx, tool, _arguments: tool.name not in self.settled)


def _sendable(result: Any) -> Any:
    """A result that could not be encoded for the model would fail the turn after its tool had taken effect."""
    if isinstance(result, str):
        return well_formed(result)
    try:
        ToolReturnPart("", result).model_response_str()
    except ValueError:
        return as_json(result)
    return result
