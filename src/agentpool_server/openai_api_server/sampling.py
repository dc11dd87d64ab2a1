"""The model settings that both endpoints take."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel, Field

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh"]


class Sampling(BaseModel):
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
        more["thinking"] = False if effort == "none" else effort
        return self.sampling | {name: value for name, value in more.items() if value is not None}


_NAMES = tuple(Sampling.model_fields)
