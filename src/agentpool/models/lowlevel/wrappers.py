"""The base of the model wrappers that every request passes."""

from __future__ import annotations

from typing import Any

from pydantic_ai.models.wrapper import WrapperModel


class LightWrapperModel(WrapperModel):
    """A wrapper whose subclasses' request methods are called as they are written.

    pydantic-ai puts three layers around those of every model class, for timing, downloads and special tokens. Only the
    innermost model's have any effect.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        written = {name: method for name, method in vars(cls).items() if name in ("request", "request_stream")}
        super().__init_subclass__(**options)
        for name, method in written.items():
            setattr(cls, name, method)
