"""The model settings that both endpoints take."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, FiniteFloat

_EFFORT_SYNONYMS = {
    **dict.fromkeys(("", "auto", "adaptive"), "default"),
    **dict.fromkeys(("off", "disable", "disabled"), "none"),
    "min": "minimal",
    "ultra": "max",
}


def _effort(value: object) -> object:
    return _EFFORT_SYNONYMS.get(word := value.strip().lower(), word) if isinstance(value, str) else value


def _stop_sequences(value: list[str] | str | None) -> list[str] | None:
    return [text for text in ([value] if isinstance(value, str) else value or ()) if text] or None


def _whole_biases(biases: dict[str, float] | None) -> dict[str, int] | None:
    return {token: round(bias) for token, bias in biases.items()} if biases else None


Effort = Annotated[
    Literal["default", "none", "minimal", "low", "medium", "high", "xhigh", "max"], BeforeValidator(_effort)
]
TokenLimit = Annotated[
    Annotated[int, Field(ge=-2)] | None, AfterValidator(lambda limit: limit if limit and limit > 0 else None)
]
"""Clients of llama.cpp, Ollama and LM Studio send 0, -1 or -2 for no limit."""
Seed = Annotated[int | None, AfterValidator(lambda seed: None if seed == -1 else seed)]
"""They send -1 for a random seed."""
Stop = Annotated[list[str] | str | None, AfterValidator(_stop_sequences)]
LogitBias = Annotated[
    dict[str, FiniteFloat] | None, BeforeValidator(lambda biases: biases or None), AfterValidator(_whole_biases)
]
Summary = Annotated[
    Literal["auto", "concise", "detailed"] | None, BeforeValidator(lambda word: None if word == "none" else word)
]


class SamplingSettings(BaseModel):
    """The fields that have the same name in both requests and in a model's settings."""

    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    parallel_tool_calls: bool | None = None

    @property
    def sampling(self) -> dict[str, Any]:
        return {name: value for name in _NAMES if (value := getattr(self, name)) is not None}

    def settings(self, effort: Effort | None, **more: object) -> dict[str, Any]:
        """Those that were given."""
        more["thinking"] = {"none": False, "default": None}.get(effort or "default", effort)
        return self.sampling | {name: value for name, value in more.items() if value is not None}


_NAMES = tuple(SamplingSettings.model_fields)
