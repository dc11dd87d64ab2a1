"""The pydantic models that a node's input and answer must match."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel, ValidationError

from agentpool.errors import RunError
from agentpool.messages import ChatMessage, as_json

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
            raise RunError(f"The input does not fit what {node} takes. {mistakes(error)}", "invalid_input") from None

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
            raise RunError(f"The answer of {node} does not fit its response model. {mistakes(error)}") from None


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


def mistakes(error: ValidationError) -> str:
    """The first validation errors, as one line."""
    errors = error.errors()[:_MAX_ERRORS_SHOWN]
    return " ".join(f"{'.'.join(map(str, e['loc'])) or 'As JSON'}: {e['msg']}." for e in errors)
