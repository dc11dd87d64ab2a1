"""Config models for tools: functions, built-in toolsets, OpenAPI documents, other nodes and MCP servers."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import ByteSize, Field, PositiveInt, ValidationInfo, field_validator, model_validator

from agentpool.manifest.approvals import ApprovalRules, check_rules, rules_field
from agentpool.manifest.values import (
    LEVEL_DESCRIPTION,
    Category,
    Config,
    ImportPath,
    NodeRef,
    PermissionLevel,
    Size,
    Text,
    Timeout,
    Url,
    must_match,
    reference_to,
    resolved_by,
    union_error,
    validated_by,
)


def is_url(spec: str) -> bool:
    return spec.lower().startswith(("http://", "https://"))


def _resolve_spec(spec: str, folder: Path) -> str:
    if is_url(spec):
        return spec
    path = folder / spec
    with suppress(OSError):  # a name that is too long
        if path.is_file():
            return str(path)
    raise ValueError(f"there is no file {path}; give a URL, or a path from the manifest's folder")


def _check_header(text: str) -> None:
    if not (text.isascii() and text.isprintable() and text == text.strip()):
        raise ValueError("must be one line of ASCII, with no space at either end")


def _resolve_folder(path: Path, folder: Path) -> Path:
    with suppress(OSError, RuntimeError):  # a name that is too long, or the home of an unknown user
        path = folder / path.expanduser()
        if path.is_dir():
            return path
    raise ValueError(f"there is no folder {path}; paths start at the manifest's folder")


HeaderText = Annotated[str, validated_by(_check_header)]
Credential = Annotated[HeaderText, Field(min_length=1)]
FolderPath = Annotated[Path, resolved_by(_resolve_folder)]
ToolName = Annotated[
    str, must_match(r"[A-Za-z0-9_-]{1,64}", "'{}' cannot name a tool; use up to 64 letters, digits, '_' and '-'")
]
Namespace = Annotated[str, must_match(r"[A-Za-z0-9_-]{1,32}", "must be up to 32 letters, digits, '_' and '-'")]
ToolSelection = Annotated[bool | tuple[str, ...], union_error("true, false or a list of tool names")]


class GatedConfig(Config):
    """An entry that takes `requires_confirmation`, and its long form."""

    approval: ApprovalRules | None = rules_field("each call")

    @model_validator(mode="after")
    def _check_approval(self) -> Self:
        check_rules(self, self.approval, "requires_confirmation")
        return self


class BearerAuthConfig(Config):
    """A token in the Authorization header."""

    type: Literal["bearer"] = Field(default="bearer", description="The kind of credential.")
    token: Credential = Field(repr=False, description="The token.")


class BasicAuthConfig(Config):
    """HTTP basic authentication."""

    type: Literal["basic"] = Field(default="basic", description="The kind of credential.")
    username: Text = Field(description="The user.")
    password: str = Field(repr=False, description="The user's password.")


class KeyAuthConfig(Config):
    """A key in a header or in the query."""

    type: Literal["api_key"] = Field(default="api_key", description="The kind of credential.")
    key: Credential = Field(repr=False, description="The key.")
    name: Credential = Field(default="X-API-Key", description="The header or the query parameter.")
    location: Literal["header", "query"] = Field(default="header", description="Where the key goes.")


class OAuthConfig(Config):
    """Tokens from OAuth 2's client credentials grant."""

    type: Literal["oauth2"] = Field(default="oauth2", description="The kind of credential.")
    token_url: Url = Field(description="Where tokens are issued.")
    client_id: Text = Field(description="The client.")
    client_secret: Text = Field(repr=False, description="The client's secret.")
    scopes: tuple[Text, ...] = Field(default=(), description="The scopes to ask for.")


ApiAuthConfig = Annotated[BearerAuthConfig | BasicAuthConfig | KeyAuthConfig | OAuthConfig, Field(discriminator="type")]


class OpenApiConfig(GatedConfig):
    """A tool for each operation of an OpenAPI document."""

    type: Literal["openapi"] = Field(default="openapi", description="The kind of tool.")
    enabled: bool = Field(default=True, description="Whether the agent gets these tools.")
    permission_level: PermissionLevel | None = Field(default=None, description=LEVEL_DESCRIPTION)
    spec: Annotated[Text, resolved_by(_resolve_spec)] = Field(description="The document: a file or a URL.")
    base_url: Url | None = Field(default=None, description="Where the API is. Default: the document's first server.")
    auth: ApiAuthConfig | None = Field(default=None, description="The credential that is sent with every call.")
    headers: dict[str, HeaderText] = Field(default={}, repr=False, description="Sent with every call.")
    include: tuple[Text, ...] | None = Field(
        default=None, description="Only these operations, each given as an id, 'GET /path' or 'tag:name', with *."
    )
    exclude: tuple[Text, ...] = Field(default=(), description="Never these operations.")
    read_only: tuple[Text, ...] = Field(default=(), description="Operations that change nothing, though not GET.")
    requires_confirmation: bool = Field(default=True, description="Ask for approval before each change.")
    approver_role: Text | None = Field(default=None, description="Ask before each change; only this role can approve.")
    namespace: Namespace | None = Field(default=None, description="Goes in front of each tool's name.")
    timeout: Timeout = Field(default=30, description="How long a call may take.")
    max_response: Size = Field(default=ByteSize(100_000), description="How much of a response is read.")


class _ToolsetConfig(Config):
    enabled: bool = Field(default=True, description="Whether the agent gets these tools.")
    permission_level: PermissionLevel | None = Field(default=None, description=LEVEL_DESCRIPTION)


class _FolderToolsetConfig(GatedConfig, _ToolsetConfig):
    root: FolderPath | None = Field(
        default=None, description="The only folder that the tools can reach. Default: the session's folder."
    )
    read_only: bool = Field(default=False, description="Leave out the tools that change files.")
    requires_confirmation: bool = Field(
        default=True, description="Ask for approval before each change. Reads need none."
    )
    hidden: tuple[Text, ...] = Field(
        default=(".env", ".env.*"), description="Patterns for names of files and folders that the tools refuse."
    )

    @property
    def changes_files(self) -> bool:
        return not self.read_only

    @model_validator(mode="after")
    def _check_confirmation(self) -> Self:
        if self.requires_confirmation and "requires_confirmation" in self.model_fields_set and not self.changes_files:
            raise ValueError(
                "'requires_confirmation' gates changes, and these tools only read; "
                "remove it, or give the agent requires_tool_confirmation: always"
            )
        return self


class FilesConfig(_FolderToolsetConfig):
    """Reading, searching and changing files in the session's folder."""

    type: Literal["file_access", "read", "grep", "list_directory"] = Field(
        default="file_access", description="file_access gives all the file tools; the others give one each."
    )

    @property
    def changes_files(self) -> bool:
        return self.type == "file_access" and not self.read_only


class CodeConfig(_FolderToolsetConfig):
    """Checking and formatting Python in the session's folder, and finding definitions there."""

    type: Literal["code"] = Field(default="code", description="The kind of tool.")


class SearchConfig(GatedConfig, _ToolsetConfig):
    """Searching the web with DuckDuckGo."""

    type: Literal["search"] = Field(default="search", description="The kind of tool.")
    max_results: PositiveInt = Field(default=10, description="The most results of one search.")
    requires_confirmation: bool = Field(default=False, description="Ask for approval before each query is sent.")
    timeout: Timeout = Field(default=15, description="How long a search may take.")


class SandboxConfig(Config):
    """What a shell command may reach besides the session's folder."""

    mode: Literal["auto", "required", "off"] = Field(
        default="auto",
        description="Where this machine cannot confine commands, auto has an admin approve each one, and required "
        "refuses to start. off confines nothing.",
    )
    network: bool = Field(default=False, description="Give every command this machine's network, loopback included.")
    readable: tuple[FolderPath, ...] = Field(default=(), description="Further folders that commands can read.")
    writable: tuple[FolderPath, ...] = Field(default=(), description="Further folders that commands can change.")
    max_memory: Size = Field(default=ByteSize(4 * 2**30), description="For all the processes of one command.")
    max_processes: PositiveInt = Field(default=1024, description="The most processes and threads of one command.")


class ShellConfig(GatedConfig, _ToolsetConfig):
    """Shell commands, confined to the session's folder."""

    type: Literal["bash", "process_management", "execution"] = Field(default="bash", description="The kind of tool.")
    requires_confirmation: bool = Field(default=True, description="Ask for approval before each command.")
    timeout: Timeout = Field(default=120, description="How long a command may run.")
    max_output: Size = Field(
        default=ByteSize(30_000), description="How much output is kept: half from its start and half from its end."
    )
    env: dict[str, str] = Field(default={}, repr=False, description="Variables added to a command's environment.")
    sandbox: SandboxConfig = Field(default_factory=SandboxConfig, description="How commands are confined.")


class SkillFoldersConfig(Config):
    """The skill folders for each `skills` toolset that has no `paths` of its own. A list is short for `paths`."""

    paths: tuple[FolderPath, ...] | None = Field(
        default=None, description="Skills, or folders of them. Default: skills, .agents/skills and .claude/skills."
    )


class SkillsConfig(_ToolsetConfig):
    """Instructions in SKILL.md files, which the model loads when it needs them."""

    type: Literal["skills"] = Field(default="skills", description="The kind of tool.")
    paths: tuple[FolderPath, ...] | None = Field(
        default=None, description="Skills, or folders of them. Default: the top-level `skills`."
    )


class KnowledgeToolConfig(_ToolsetConfig):
    """Searching knowledge bases."""

    type: Literal["knowledge"] = Field(default="knowledge", description="The kind of tool.")
    bases: tuple[Annotated[str, reference_to("knowledge base", lambda scope: scope.bases)], ...] = Field(
        min_length=1, description="Names in the top-level `knowledge`."
    )
    max_results: int = Field(default=5, ge=1, le=100, description="The most passages of one search.")


class UserMemoryConfig(_ToolsetConfig):
    """Keeping facts about the signed-in user, across sessions."""

    type: Literal["user_memory"] = Field(default="user_memory", description="The kind of tool.")
    max_memories: int = Field(default=100, ge=1, le=1000, description="The most memories that one user may have.")


class PlainToolsetConfig(_ToolsetConfig):
    """A toolset that has no settings."""

    type: Literal["plan", "question", "resources"] = Field(
        description="Keeping a plan, asking the user, or reading the resources of the agent's MCP servers and skills."
    )


BuiltinConfig = (
    FilesConfig
    | CodeConfig
    | SearchConfig
    | ShellConfig
    | SkillsConfig
    | OpenApiConfig
    | KnowledgeToolConfig
    | UserMemoryConfig
    | PlainToolsetConfig
)


class FunctionToolConfig(GatedConfig):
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
        default=None, description="The tool's kind of side effect. read_only implies idempotent."
    )
    permission_level: PermissionLevel | None = Field(default=None, description=LEVEL_DESCRIPTION)
    idempotent: bool = Field(
        default=False, validate_default=True, description="A call that a crash cut short may be repeated."
    )

    @field_validator("idempotent")
    @classmethod
    def _default_idempotent(cls, idempotent: bool, info: ValidationInfo) -> bool:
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


class _McpServerConfig(GatedConfig):
    name: Text | None = Field(default=None, description="The server's name in messages.")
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
    category: Category | None = Field(default=None, description="Its tools' kind of side effect. Default: write.")
    permission_level: PermissionLevel | None = Field(default=None, description=LEVEL_DESCRIPTION)


class StdioMcpServerConfig(_McpServerConfig):
    """An MCP server that is started as a process."""

    type: Literal["stdio"] = Field(default="stdio", description="The transport.")
    command: Text = Field(description="The program.")
    args: tuple[str, ...] = Field(default=(), description="Its arguments.")
    env: dict[str, str] = Field(default={}, repr=False, description="Variables added to its environment.")
    cwd: Text = Field(default=".", description="The folder that it starts in, from the manifest's folder.")


class McpOAuthConfig(Config):
    """Each user signs in to the server with their own account."""

    type: Literal["oauth"] = Field(description="The kind of sign-in.")
    scopes: tuple[Annotated[str, Field(pattern=r"^[!#-\[\]-~]+$")], ...] | None = Field(
        default=None, description="The scopes to ask for. Default: those that the server suggests."
    )
    issuer: Url | None = Field(default=None, description="The authorization server. Default: the one that it names.")
    client_id: Text | None = Field(default=None, description="A client that you registered. Default: register one.")
    client_secret: Text | None = Field(default=None, repr=False, description="That client's secret, if it has one.")

    @model_validator(mode="after")
    def _check_client(self) -> Self:
        if self.client_secret and not self.client_id:
            raise ValueError("client_secret needs a client_id")
        if self.client_id and not self.issuer:
            raise ValueError("client_id needs the issuer that it is registered with, so that no other server gets it")
        return self


class HttpMcpServerConfig(_McpServerConfig):
    """An MCP server that is reached over HTTP."""

    type: Literal["streamable-http", "sse"] = Field(default="streamable-http", description="The transport.")
    url: Url = Field(description="The server's endpoint.")
    headers: dict[str, str] = Field(default={}, repr=False, description="Sent with every request.")
    forward_caller: bool = Field(default=False, description="Name the caller in the headers of each tool call.")
    auth: McpOAuthConfig | None = Field(default=None, description="Have each user sign in with their own account.")

    @model_validator(mode="after")
    def _check_auth(self) -> Self:
        if self.auth and any(name.lower() == "authorization" for name in self.headers):
            raise ValueError("with auth, each user's token is the Authorization header; remove it from headers")
        return self


McpServerConfig = Annotated[StdioMcpServerConfig | HttpMcpServerConfig, Field(discriminator="type")]
