"""The fields that requests to Chat Completions and Responses share: attachments, model settings and tool calls."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    FiniteFloat,
    ValidationError,
    ValidatorFunctionWrapHandler,
    model_validator,
)

from agentpool.messages import UNKNOWN_TYPE, File, Text, as_dict, as_list
from agentpool_server.shared.inputs import (
    UNREADABLE_NOTE,
    decode_base64,
    file_from_url,
    guess_media_type,
    history_length,
    is_data_url,
    parse_tool_arguments,
)


class ContentPart(BaseModel, ABC):
    """A part of a message, as either API sends it."""

    @abstractmethod
    def read(self) -> Text | File:
        """Raises `ValueError` if the part is incomplete or its data is invalid."""

    @cached_property
    def part(self) -> Text | File:
        return self.read()

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        _ = self.part  # read it now, so that an error names this part
        return self


def parts_of(content: Iterable[ContentPart]) -> list[Text | File]:
    return [sent.part for sent in content]


def note_unreadable_history(text_type: str, messages: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Validate messages, with a note in place of each unreadable part in the history. See `history_length`."""
    try:
        return validate(messages)
    except ValidationError as error:
        sent = as_list(messages)
        history = history_length([as_dict(message).get("role") for message in sent])
        for problem in error.errors():
            # In a Responses request, the item's type comes after its index.
            match [step for step in problem["loc"] if step not in ("message", "function_call_output")]:
                case [int(index), "content" | "output" as field, int(part), *_] if index < history:
                    sent[index][field][part] = {"type": text_type, "text": UNREADABLE_NOTE}
                case _:
                    pass
        return validate(messages)


def read_document(data: str | None, name: str | None) -> File:
    """`data` is a data URL, or plain base64 whose type is guessed from `name`. Raises `ValueError`."""
    if data is None:
        raise ValueError("This server stores no uploads, so it knows no file_id. Send the file as file_data")
    file = (
        file_from_url(data, name=name)
        if is_data_url(data)
        else File(guess_media_type(name), decode_base64(data), name=name)
    )
    if file.media_type == UNKNOWN_TYPE:
        raise ValueError("The file's type is unknown. Give it in a data URL, or by the filename's extension")
    return file


_EFFORT_SYNONYMS = {
    **dict.fromkeys(("", "auto", "adaptive"), "default"),
    **dict.fromkeys(("off", "disable", "disabled"), "none"),
    "min": "minimal",
    **dict.fromkeys(("x-high", "x_high", "extra-high", "extra_high"), "xhigh"),
    "ultra": "max",
}


def _normalize_effort(value: object) -> object:
    return _EFFORT_SYNONYMS.get(word := value.strip().lower(), word) if isinstance(value, str) else value


def _stop_sequences(value: list[str] | str | None) -> list[str] | None:
    return [text for text in ([value] if isinstance(value, str) else value or ()) if text] or None


def _round_biases(biases: dict[str, float] | None) -> dict[str, int] | None:
    return {token: round(bias) for token, bias in biases.items()} if biases else None


Effort = Annotated[
    Literal["default", "none", "minimal", "low", "medium", "high", "xhigh", "max"], BeforeValidator(_normalize_effort)
]
TokenLimit = Annotated[
    Annotated[int, Field(ge=-2)] | None, AfterValidator(lambda limit: limit if limit and limit > 0 else None)
]
"""Clients of llama.cpp, Ollama and LM Studio send 0, -1 or -2 for no limit."""
Seed = Annotated[int | None, AfterValidator(lambda seed: None if seed == -1 else seed)]
"""The same clients send -1 for a random seed."""
Stop = Annotated[list[str] | str | None, AfterValidator(_stop_sequences)]
LogitBias = Annotated[
    dict[str, FiniteFloat] | None, BeforeValidator(lambda biases: biases or None), AfterValidator(_round_biases)
]
Summary = Annotated[
    Literal["auto", "concise", "detailed"] | None, BeforeValidator(lambda word: None if word == "none" else word)
]


class SamplingSettings(BaseModel):
    """The fields that have the same name in both APIs and in a model's settings."""

    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    parallel_tool_calls: bool | None = None

    @property
    def sampling(self) -> dict[str, Any]:
        return {name: value for name in _SAMPLING_FIELDS if (value := getattr(self, name)) is not None}

    def settings(self, effort: Effort | None, **more: object) -> dict[str, Any]:
        """The model settings that the request sets."""
        more["thinking"] = {"none": False, "default": None}.get(effort or "default", effort)
        return self.sampling | {name: value for name, value in more.items() if value is not None}


_SAMPLING_FIELDS = tuple(SamplingSettings.model_fields)


class OpenAiRequest(SamplingSettings):
    """The other fields that both APIs' requests have."""

    user: Any = None
    """The end user, if the key may name one. It is ignored otherwise."""


class CalledFunction(BaseModel):
    name: str
    arguments: str = ""

    @property
    def parsed_arguments(self) -> dict[str, Any]:
        return parse_tool_arguments(self.arguments)


def expand_tool_choice(value: object) -> object:
    """A `tool_choice` may be a string, which is short for an object with that `type`."""
    return {"type": value} if isinstance(value, str) else value
