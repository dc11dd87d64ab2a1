"""The user's code around nodes and inside agents, and that which is told what happened."""

from __future__ import annotations

from typing import Any, Self

from pydantic import Field, model_validator

from agentpool.manifest.values import Config, ImportPath, Text


class MiddlewareConfig(Config):
    """One layer around a node: an object with hooks, or a function for each hook."""

    import_path: ImportPath | None = Field(default=None, description="An object with hooks, or what makes one.")
    args: dict[str, Any] = Field(default={}, repr=False, description="Keyword arguments for making the object.")
    before: ImportPath | None = Field(default=None, description="A function that gets the input.")
    after: ImportPath | None = Field(default=None, description="A function that gets the answer.")
    on_error: ImportPath | None = Field(default=None, description="A function that gets the failure.")

    @model_validator(mode="after")
    def _is_an_object_or_functions(self) -> Self:
        if bool(self.import_path) == bool(self.before or self.after or self.on_error):
            raise ValueError("middleware needs either 'import_path', or some of 'before', 'after' and 'on_error'")
        if self.args and not self.import_path:
            raise ValueError("'args' go to an 'import_path', and there is none; remove them")
        return self


class CapabilityConfig(Config):
    """A capability of pydantic-ai."""

    type: Text = Field(description="The name of one of pydantic-ai's, such as Thinking, or an import path.")
    args: dict[str, Any] = Field(default={}, repr=False, description="Keyword arguments for making it.")


class ListenersConfig(Config):
    """Functions of one value, which are told what happened and can change nothing."""

    run_completed: tuple[ImportPath, ...] = Field(default=(), description="Told of each run that gave an answer.")
    tool_executed: tuple[ImportPath, ...] = Field(default=(), description="Told of each tool's result.")
    tokens_used: tuple[ImportPath, ...] = Field(default=(), description="Told of each model response's usage.")
