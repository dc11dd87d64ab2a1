"""What a node can be configured with: request and response models, prompt versions, and triggers."""

from __future__ import annotations

import json
import random
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import BaseModel, ValidationError
from sqlalchemy import Connection

from agentpool.errors import RunError
from agentpool.ids import stable_id
from agentpool.manifest.prompts import BASE_VERSION
from agentpool.manifest.triggers import AlertConfig, TriggerConfig
from agentpool.messages import ChatMessage, as_json
from agentpool.requests import Caller
from agentpool.store import notes

_MAX_ERRORS_SHOWN = 10


@dataclass(frozen=True, slots=True)
class NodeContract:
    """The `Request` and `Response` models of an agent's folder. They apply whoever calls the node."""

    request: type[BaseModel] | None = None
    response: type[BaseModel] | None = None

    def read_request(self, node: str, content: Any) -> Any:
        """Validate an input. Text is parsed as JSON, or else fills the model's required field if it has only one.

        Raises:
            RunError: The input does not match the model.
        """
        if self.request is None:
            return content
        try:
            return _validate(self.request, content)
        except ValidationError as error:
            raise RunError(
                f"The input does not fit what {node} takes. {describe_validation_error(error)}", "invalid_input"
            ) from None

    def read_response(self, node: str, output: Any) -> Any:
        """Validate an answer. Raises `RunError` if it does not match the model."""
        if self.response is None:
            return output
        message: ChatMessage[Any] = output if isinstance(output, ChatMessage) else ChatMessage(output)  # pyright: ignore[reportUnknownVariableType]
        if message.client_calls:
            return message
        try:
            return replace(message, content=_validate(self.response, message.content))
        except ValidationError as error:
            raise RunError(
                f"The answer of {node} does not fit its response model. {describe_validation_error(error)}"
            ) from None


def _validate(model: type[BaseModel], content: Any) -> BaseModel:
    if isinstance(content, model):
        return content
    if isinstance(content, str):
        content = _from_text(model, content)
    return model.model_validate_json(json.dumps(as_json(content)), by_name=True)


def _from_text(model: type[BaseModel], text: str) -> Any:
    with suppress(ValueError, RecursionError):
        if text.lstrip().startswith(("{", "[")):
            return json.loads(text)
    required = [name for name, field in model.model_fields.items() if field.is_required()]
    return {required[0]: text} if len(required) == 1 else text


def describe_validation_error(error: ValidationError) -> str:
    """The first validation errors, as one line."""
    errors = error.errors()[:_MAX_ERRORS_SHOWN]
    return " ".join(f"{'.'.join(map(str, e['loc'])) or 'As JSON'}: {e['msg']}." for e in errors)


PROMPT_VERSION_KEY = "prompt_version"
"""The key of the chosen version, in a session's notes and in a turn's journal."""


@dataclass(frozen=True, slots=True)
class PromptVersion:
    """Overrides for an agent's prompt, model and settings."""

    prompt: str | None = None
    model: str | None = None
    """One of the manifest's `model_variants`."""
    settings: Mapping[str, Any] = field(default_factory=dict[str, Any])
    description: str | None = None


@dataclass(frozen=True, slots=True)
class PromptVersions:
    """An agent's versions. `split` gives their weights for a random choice, which replaces `default`."""

    by_name: Mapping[str, PromptVersion] = field(default_factory=lambda: {BASE_VERSION: PromptVersion()})
    default: str = BASE_VERSION
    split: Mapping[str, float] = field(default_factory=dict[str, float])
    is_stored: bool = False
    """The agent is a stored one, whose owner may replace its only version while a run waits."""

    @classmethod
    def of_text(cls, prompt: str) -> PromptVersions:
        """A stored agent's version. It is named after its text, so that feedback on another text is kept apart."""
        name = f"v-{stable_id(prompt)[:8]}"
        return cls({name: PromptVersion()}, name, is_stored=True)

    def choose(self, connection: Connection, session_id: str, node: str) -> str:
        """The version for a request that names none. A session keeps its version while that has a weight."""
        if not self.split:
            return self.default

        def draw(earlier: str | None) -> str:
            if earlier and self.split.get(earlier):
                return earlier
            return random.choices(list(self.split), list(self.split.values()))[0]

        return notes.update(connection, session_id, PROMPT_VERSION_KEY, node, draw)


@dataclass(frozen=True, slots=True)
class AutomationSettings:
    """A node's triggers and alerts."""

    triggers: tuple[TriggerConfig, ...] = ()
    alerts: tuple[AlertConfig, ...] = ()
    caller: Caller | None = None
    """The caller that the triggers run as. None is the manifest's owner, whose webhook URLs are not screened."""

    def __bool__(self) -> bool:
        return bool(self.triggers or self.alerts)
