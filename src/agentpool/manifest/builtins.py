"""The toolsets that come with agentpool."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, ByteSize, Field, PositiveInt, ValidationInfo, model_validator

from agentpool.manifest.openapi import OpenApiConfig
from agentpool.manifest.permissions import LEVEL_DESCRIPTION, PermissionLevel
from agentpool.manifest.values import Config, Size, Text, Timeout, ValidationScope


def _find_folder(path: Path, info: ValidationInfo) -> Path:
    scope = info.context
    if not isinstance(scope, ValidationScope) or path in map(Path, scope.unexpanded):
        return path
    try:
        path = scope.folder / path.expanduser()
        if path.is_dir():
            return path
    except (OSError, RuntimeError):  # a name that is too long, or the home of an unknown user
        pass
    raise ValueError(f"there is no folder {path}; paths start at the manifest's folder")


FolderPath = Annotated[Path, AfterValidator(_find_folder)]


class _ToolsetConfig(Config):
    enabled: bool = Field(default=True, description="Whether the agent gets these tools.")
    permission_level: PermissionLevel | None = Field(default=None, description=LEVEL_DESCRIPTION)


class _FolderToolsetConfig(_ToolsetConfig):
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
    def _confirms_something(self) -> Self:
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


class SearchConfig(_ToolsetConfig):
    """Searching the web with DuckDuckGo."""

    type: Literal["search"] = Field(default="search", description="The kind of tool.")
    max_results: PositiveInt = Field(default=10, description="The most results of one search.")
    requires_confirmation: bool = Field(default=False, description="Ask for approval before each query is sent.")
    timeout: Timeout = Field(default=15, description="How long a search may take.")


class ShellConfig(_ToolsetConfig):
    """Shell commands. They start in the session's folder, and are not confined to it."""

    type: Literal["bash", "process_management", "execution"] = Field(default="bash", description="The kind of tool.")
    requires_confirmation: bool = Field(default=True, description="Ask for approval before each command.")
    timeout: Timeout = Field(default=120, description="How long a command may run.")
    max_output: Size = Field(
        default=ByteSize(30_000), description="How much output is kept: half from its start and half from its end."
    )
    env: dict[str, str] = Field(default={}, repr=False, description="Variables added to a command's environment.")


class SkillFoldersConfig(Config):
    """Where skills are, for each `skills` toolset that has no `paths` of its own. A list stands for its `paths`."""

    paths: tuple[FolderPath, ...] | None = Field(
        default=None, description="Skills, or folders of them. Default: skills, .agents/skills and .claude/skills."
    )


class SkillsConfig(_ToolsetConfig):
    """Instructions in SKILL.md files, which the model loads when it needs them."""

    type: Literal["skills"] = Field(default="skills", description="The kind of tool.")
    paths: tuple[FolderPath, ...] | None = Field(
        default=None, description="Skills, or folders of them. Default: the top-level `skills`."
    )


class PlainToolsetConfig(_ToolsetConfig):
    """A toolset that has no settings."""

    type: Literal["plan", "question", "resources"] = Field(
        description="Keeping a plan, asking the user, or reading the resources of the agent's MCP servers and skills."
    )


BuiltinConfig = (
    FilesConfig | CodeConfig | SearchConfig | ShellConfig | SkillsConfig | OpenApiConfig | PlainToolsetConfig
)
