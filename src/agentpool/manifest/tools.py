"""What an agent may call: functions, built-in toolsets, other nodes and the tools of MCP servers."""

from __future__ import annotations

import re
from typing import Annotated, Literal

from pydantic import Field, ValidationInfo, field_validator

from agentpool.manifest.builtins import BuiltinConfig
from agentpool.manifest.permissions import LEVEL_DESCRIPTION, Category, PermissionLevel
from agentpool.manifest.values import Config, ImportPath, NodeRef, Text, Timeout, Url, checked, expecting


def _check_tool_name(text: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", text):
        raise ValueError(f"'{text}' cannot name a tool; use up to 64 letters, digits, '_' and '-'")


ToolName = Annotated[str, checked(_check_tool_name)]
ToolSelection = Annotated[bool | tuple[str, ...], expecting("true, false or a list of tool names")]


class FunctionToolConfig(Config):
    """A Python function as a tool."""

    type: Literal["import"] = Field(default="import", description="The kind of tool.")
    import_path: ImportPath = Field(description="The function, as module.name or module:name.")
    name: ToolName | None = Field(default=None, description="Default: the function's name.")
    description: str | None = Field(default=None, description="Default: the function's docstring.")
    enabled: bool = Field(default=True, description="Whether the agent gets the tool.")
    requires_confirmation: bool = Field(default=False, description="Ask for approval before each call.")
    approver_role: Text | None = Field(
        default=None,
        description="The role that approves. It asks before each call, unless requires_confirmation is false and the "
        "tool raises ApprovalRequired itself.",
    )
    category: Category | None = Field(
        default=None, description="What the tool does to the world. read_only implies idempotent."
    )
    permission_level: PermissionLevel | None = Field(default=None, description=LEVEL_DESCRIPTION)
    idempotent: bool = Field(
        default=False, validate_default=True, description="A call that a crash cut short may be repeated."
    )

    @field_validator("idempotent")
    @classmethod
    def _reading_is_idempotent(cls, idempotent: bool, info: ValidationInfo) -> bool:
        return idempotent or info.data.get("category") == "read_only"


class SubagentToolConfig(Config):
    """Lets the agent hand a task to another node."""

    type: Literal["subagent", "agent_cli", "agent_management"] = Field(
        default="subagent", description="subagent gives delegate; the others give list_agents too."
    )
    enabled: bool = Field(default=True, description="Whether the agent gets these tools.")
    agents: tuple[NodeRef, ...] | None = Field(default=None, description="Default: every node that the caller may use.")


ToolConfig = Annotated[FunctionToolConfig | SubagentToolConfig | BuiltinConfig, Field(discriminator="type")]


class WorkerConfig(Config):
    """Another node, offered as a tool of its own."""

    name: NodeRef = Field(description="An agent, team or graph.")
    pass_message_history: bool = Field(default=False, description="Show the worker the conversation so far.")


class _McpServerConfig(Config):
    name: Text | None = Field(default=None, description="What messages call the server.")
    enabled: bool = Field(default=True, description="Whether the server is used.")
    optional: bool = Field(default=False, description="While it is down, runs go on without it instead of failing.")
    timeout: Timeout = Field(default=60, description="How long to wait for the server.")
    enabled_tools: tuple[str, ...] | None = Field(default=None, description="Offer only these tools.")
    disabled_tools: tuple[str, ...] = Field(default=(), description="Never offer these tools.")
    requires_confirmation: ToolSelection | None = Field(
        default=None,
        description="Tools that need approval; true for all. Unless it is false, those marked as destructive do too.",
    )
    approver_role: Text | None = Field(
        default=None, description="The role that approves. Without requires_confirmation, all tools need it."
    )
    idempotent: ToolSelection = Field(default=False, description="Tools that are safe to repeat; true for all.")
    category: Category | None = Field(default=None, description="What its tools do to the world. Default: write.")
    permission_level: PermissionLevel | None = Field(default=None, description=LEVEL_DESCRIPTION)


class StdioMcpServerConfig(_McpServerConfig):
    """An MCP server that is started as a process."""

    type: Literal["stdio"] = Field(default="stdio", description="The transport.")
    command: Text = Field(description="The program.")
    args: tuple[str, ...] = Field(default=(), description="Its arguments.")
    env: dict[str, str] = Field(default={}, repr=False, description="Variables added to its environment.")
    cwd: Text = Field(default=".", description="The folder that it starts in, from the manifest's folder.")


class HttpMcpServerConfig(_McpServerConfig):
    """An MCP server that is reached over HTTP."""

    type: Literal["streamable-http", "sse"] = Field(default="streamable-http", description="The transport.")
    url: Url = Field(description="The server's endpoint.")
    headers: dict[str, str] = Field(default={}, repr=False, description="Sent with every request.")
    forward_caller: bool = Field(default=False, description="Name the caller in the headers of each tool call.")


McpServerConfig = Annotated[StdioMcpServerConfig | HttpMcpServerConfig, Field(discriminator="type")]
