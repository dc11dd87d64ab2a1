"""Shell commands, for a model through the tool `bash` and for an admin directly."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, cast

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
from agentpool.environment.sandbox import run_confined, sandbox_problem
from agentpool.errors import AgentPoolError, Forbidden, InvalidRequest
from agentpool.ids import new_id
from agentpool.manifest.tools import CodeConfig, FilesConfig, SandboxConfig, ShellConfig
from agentpool.messages import ToolCall, ToolResult
from agentpool.nodes.node import HostContext, MessageNode, Turn
from agentpool.records import Run
from agentpool.requests import RunRequest
from agentpool.tools.policy import Ask, ToolRule, label

_REPORT_GRACE = 10
"""Seconds that an execution environment gets to report a command that has timed out."""

_IN_EDITOR = "It will run in the editor's terminal, not confined."


def shell_tool(config: ShellConfig) -> Tool[Any]:
    sandbox = config.sandbox

    async def bash(
        ctx: RunContext[ToolExecutor],
        command: str,
        description: str = "",
        timeout: Annotated[int, Field(gt=0)] | None = None,  # noqa: ASYNC109 (the model's argument)
        network: bool = False,
        unconfined: bool = False,
    ) -> str:
        """Run a shell command in the session's folder, and get its output.

        Each command starts afresh and gets no input. What it leaves running in the background is killed.

        Args:
            command: The command line.
            description: What it does, in a few words.
            timeout: Milliseconds after which to kill it, if that is sooner than the server's limit.
            network: Commands run in a sandbox without network. Set this if it needs one. An admin must approve it.
            unconfined: Set this only if it must leave the sandbox, to use another folder or to change the Git
                repository. An admin must approve it.
        """
        turn, call_id = ctx.deps.turn, ctx.deps.current_call.id
        seconds = timeout / 1000 if timeout and timeout < config.timeout * 1000 else config.timeout
        access = sandbox.model_copy(update={"mode": "off"} if unconfined else {"network": network or sandbox.network})
        limits = config.model_copy(update={"timeout": seconds, "sandbox": access})
        in_editor = turn.recall(f"{call_id}.in_editor") and turn.answer(call_id) is not None and not network
        result = await _run_call(turn, call_id, command, limits, in_editor=bool(in_editor))
        ctx.deps.add_result_details(exit_code=result.exit_code)
        if result.outcome != "success":
            raise ToolFailed(result.content)
        return result.content

    async def before_approval(ctx: RunContext[ToolExecutor], **arguments: Any) -> None:
        """Refuse what the sandbox's mode forbids. Choose the editor's terminal if a person is told of that."""
        if arguments.get("unconfined") and sandbox.mode == "required":
            raise ToolFailed("The command did not run: on this server no command may leave the sandbox.")
        executor, editor = ctx.deps, ctx.deps.turn.run.environment
        is_choice = (
            sandbox.mode == "auto" and editor and editor.has_terminal and not required_approval(sandbox, arguments)
        )
        if is_choice and (call := executor.call_to_preview(ctx)):
            executor.approvals.notices[call.id] = _IN_EDITOR
            executor.turn.remember(f"{call.id}.in_editor", True)

    tool = Tool(bash, args_validator=cast("Any", before_approval), sequential=True, metadata={"kind": "execute"})
    offered = tool.function_schema.json_schema["properties"]
    if sandbox.mode != "auto":
        del offered["unconfined"]
    if sandbox.mode == "off" or sandbox.network:
        del offered["network"]
    return label(tool, ToolRule(floor=None if sandbox.mode == "off" else partial(required_approval, sandbox)))


def required_approval(sandbox: SandboxConfig, arguments: Mapping[str, Any]) -> Ask | None:
    """The approval that a command needs, whatever the rules say, because it gets more than the sandbox gives."""
    if sandbox.mode == "auto" and sandbox_problem():
        return Ask("admin", "It is not confined, because this server has no sandbox.")
    if sandbox.mode == "auto" and arguments.get("unconfined"):
        return Ask("admin", "It is not confined: it can reach all that the server can.")
    if sandbox.mode != "off" and arguments.get("network") and not sandbox.network:
        return Ask("admin", "It runs with the network, which includes this server's own ports.")
    return None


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
    """Run a command that has its `required_approval`. If it is not confined, an editor's terminal is preferred."""
    manifest, sandbox = turn.run.host.manifest, config.sandbox
    variables = child_environment(manifest) | config.env
    if sandbox.mode == "required" or (sandbox.mode == "auto" and not sandbox_problem()):
        return await run_confined(command, variables, folder, manifest, sandbox, live)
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


async def _run_call(turn: Turn, call_id: str, line: str, config: ShellConfig, *, in_editor: bool = False) -> ToolResult:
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
    result = await _run_in_environment(turn, command) if in_editor else None
    result = result or await execute_command(turn, command, config, folder)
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
