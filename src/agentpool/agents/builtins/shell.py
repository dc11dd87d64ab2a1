"""Shell commands, for a model through the tool `bash` and for an admin directly."""

from __future__ import annotations

import asyncio
import contextlib
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field
from pydantic_ai import RunContext, Tool
from pydantic_ai.exceptions import ToolFailed

from agentpool.agents.tool_executor import ToolExecutor
from agentpool.decoding import well_formed
from agentpool.environment.execution import (
    CommandOutput,
    CommandResult,
    EnvironmentUnavailable,
    ShellCommand,
    child_environment,
    run_command,
)
from agentpool.environment.folders import SessionFolder
from agentpool.environment.sandbox import run_confined
from agentpool.errors import AgentPoolError, Forbidden, InvalidRequest
from agentpool.ids import new_id
from agentpool.manifest.tools import CodeConfig, FilesConfig, SandboxConfig, ShellConfig
from agentpool.messages import ToolCall, ToolResult
from agentpool.nodes.node import HostContext, MessageNode, Turn
from agentpool.records import Run
from agentpool.requests import RunRequest

_REPORT_GRACE = 10
"""Seconds that an execution environment gets to report a command that has timed out."""


def shell_tool(config: ShellConfig) -> Tool[Any]:
    async def bash(
        ctx: RunContext[ToolExecutor],
        command: str,
        description: str = "",
        timeout: Annotated[int, Field(gt=0)] | None = None,  # noqa: ASYNC109 (the model's argument)
    ) -> str:
        """Run a shell command in the session's folder, and get its output.

        Each command starts afresh and gets no input. What it leaves running in the background is killed.

        Args:
            command: The command line.
            description: What it does, in a few words.
            timeout: Milliseconds after which to kill it, if that is sooner than the server's limit.
        """
        seconds = timeout / 1000 if timeout and timeout < config.timeout * 1000 else config.timeout
        limits = config.model_copy(update={"timeout": seconds})
        result = await _run_call(ctx.deps.turn, ctx.deps.current_call.id, command, limits)
        ctx.deps.add_result_details(exit_code=result.exit_code)
        if result.outcome != "success":
            raise ToolFailed(result.content)
        return result.content

    return Tool(bash, sequential=True, metadata={"kind": "execute"})


async def submit_command(host: HostContext, request: RunRequest) -> Run:
    """Run the request's text as a shell command, with no model and no approval.

    The transcript gets the user's message, a call of `bash` and its result, all under the name `request.node`. Pass
    the session's agent there, so that the session keeps it. The run completes with an empty reply even if the
    command fails. It is never detached, so a crash does not repeat it.

    Raises:
        Forbidden: The caller is not an admin. Otherwise as `Runner.submit`.
    """
    if not request.caller.is_admin:
        raise Forbidden("Only an admin may run a shell command directly.")
    if not request.prompt.strip():
        raise InvalidRequest("There is no command to run.")
    return await host.runner.submit(
        replace(request, detached=False, steerable=False), node=_DirectCommandNode(request.node)
    )


async def execute_command(
    turn: Turn, command: ShellCommand, config: ShellConfig, folder: SessionFolder, live: CommandOutput | None = None
) -> CommandResult:
    """Run a command in the sandbox. With that off, an editor's terminal runs it if there is one, without `live`."""
    manifest = turn.run.host.manifest
    variables = child_environment(manifest) | config.env
    if config.sandbox.mode != "off":
        return await run_confined(command, variables, folder, manifest, config.sandbox, live)
    return await _run_in_environment(turn, command) or await run_command(command, variables, live)


def describe_exit(command: ShellCommand, result: CommandResult) -> str:
    """A sentence on how a command failed, or nothing if it succeeded."""
    if result.timed_out:
        return f"The command did not end within {command.timeout:g} s, and was killed."
    if result.passed_limit:
        return f"The command used more than {result.passed_limit}, and was killed."
    if result.exit_code is None:
        return "The command was ended by a signal."
    return f"The command ended with exit code {result.exit_code}." if result.exit_code else ""


class _DirectCommandNode(MessageNode[str, str]):
    async def process(self, turn: Turn) -> str:
        call = ToolCall(new_id("call"), "bash", {"command": turn.input.text}, kind="execute")
        message = turn.transcript.finish_message([call])
        assert message is not None
        turn.transcript.emit_tool_call(message, call)
        try:
            result = await _run_call(turn, call.id, turn.input.text, ShellConfig(sandbox=SandboxConfig(mode="off")))
        except AgentPoolError as error:
            result = ToolResult(call.id, call.name, str(error), "failed")
        turn.transcript.add_result(result)
        return ""


async def _run_call(turn: Turn, call_id: str, line: str, config: ShellConfig) -> ToolResult:
    folder = await turn.run.folder()
    folder = replace(folder, hidden=(*folder.hidden, *_hidden_from_file_tools(turn)))
    command = ShellCommand(
        line=line,
        cwd=folder.root,
        timeout=config.timeout,
        max_output=config.max_output,
        session_id=turn.session_id,
        call_id=call_id,
    )
    result = await execute_command(turn, command, config, folder)
    text = "\n".join(filter(None, [turn.run.host.redact(result.output).rstrip(), describe_exit(command, result)]))
    outcome = "success" if result.exit_code == 0 and not result.timed_out else "failed"
    return ToolResult(call_id, "bash", text or "(no output)", outcome, exit_code=result.exit_code)


def _hidden_from_file_tools(turn: Turn) -> list[str]:
    """The patterns for names that the agent's file tools refuse. A stored agent has the tools of any agent."""
    manifest = turn.run.host.manifest
    own = manifest.agents.get(turn.node.name)
    owners = [own] if own else [manifest.catalogue, *manifest.agents.values()]
    tools = [tool for owner in owners for tool in getattr(owner, "tools", ())]
    return [pattern for tool in tools if isinstance(tool, FilesConfig | CodeConfig) for pattern in tool.hidden]


async def _run_in_environment(turn: Turn, command: ShellCommand) -> CommandResult | None:
    if turn.run.environment is None:
        return None
    result = CommandResult("", None, timed_out=True)
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(command.timeout + _REPORT_GRACE):
                result = await turn.run.environment.run(command)
    except EnvironmentUnavailable:
        return None
    output = CommandOutput(command.max_output)
    output.add(well_formed(result.output).encode())
    return replace(result, output=("[Part of the output is left out]\n" if result.truncated else "") + str(output))
