"""The parts of a system prompt."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from agentpool.manifest.encoding import read_written
from agentpool.manifest.values import Config, ImportPath, NodeRef, Text, ValidationScope, check_template, declared


class StaticPromptConfig(Config):
    """Text, used as it is."""

    type: Literal["static"] = Field(default="static", description="The kind of prompt.")
    content: str = Field(description="The text.")


class FilePromptConfig(Config):
    """The text of a file."""

    type: Literal["file"] = Field(default="file", description="The kind of prompt.")
    variables: dict[str, Any] = Field(default={}, description="With these, the file is a Jinja2 template.")
    path: Path = Field(description="A text file, found from the manifest's folder.")

    @field_validator("path")
    @classmethod
    def _find(cls, path: Path, info: ValidationInfo) -> Path:
        """Make the path absolute, and see that the file can be used."""
        scope = info.context
        if not isinstance(scope, ValidationScope) or path in map(Path, scope.unexpanded):
            return path
        path = scope.folder / path
        try:
            if not path.is_file():
                raise ValueError(f"there is no file {path}; paths start at the manifest's folder")
            text = read_written(path)
        except OSError as error:
            raise ValueError(f"cannot read {path}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise ValueError(f"cannot read {path}; save it as UTF-8") from None
        if info.data.get("variables"):
            check_template(text)
        return path

    def read(self) -> str:
        return read_written(self.path)


class LibraryPromptConfig(Config):
    """A prompt that the manifest defines under `prompts`."""

    type: Literal["library"] = Field(default="library", description="The kind of prompt.")
    reference: Annotated[str, declared("prompt", lambda scope: scope.prompts)] = Field(
        description="A name in prompts.system_prompts."
    )


class FunctionPromptConfig(Config):
    """The text that a Python function returns."""

    type: Literal["function"] = Field(default="function", description="The kind of prompt.")
    function: ImportPath = Field(description="The function, as module.name or module:name.")
    arguments: dict[str, Any] = Field(default={}, description="Its keyword arguments.")


PromptConfig = Annotated[
    StaticPromptConfig | FilePromptConfig | LibraryPromptConfig | FunctionPromptConfig, Field(discriminator="type")
]


class NamedPromptConfig(Config):
    """A prompt that several agents can share."""

    content: str = Field(description="The text.")
    category: str | None = Field(default=None, description="A label for people who read the manifest.")


class CommandConfig(Config):
    """A prompt that users send by typing /name."""

    type: Literal["static"] = Field(default="static", description="The kind of command.")
    content: Text = Field(
        description="The prompt. What the user types after the name replaces {arguments}, or follows."
    )
    description: str | None = Field(default=None, description="Shown in the client's list of commands.")
    agent: NodeRef | None = Field(default=None, description="Who answers it. Default: the session's current node.")


class PromptLibraryConfig(Config):
    """Prompts that agents refer to by name."""

    system_prompts: dict[str, NamedPromptConfig] = Field(default={}, description="Prompts by name.")
