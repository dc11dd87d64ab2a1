"""Makes what a tool returned fit to store and to send: encodable, redacted, and within the limit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

from pydantic_ai import (
    BinaryContent,
    ToolReturn,
)
from pydantic_ai.messages import ToolReturnPart
from pydantic_core import to_json

from agentpool.decoding import well_formed
from agentpool.messages import as_json, as_text
from agentpool.models import message_conversion
from agentpool.nodes.files import size_problem, split_files

_LONGEST_SECRET = 2**14
"""Text is redacted this far past the cut, so that no part of a secret is left before it."""


@dataclass(frozen=True, slots=True)
class OutputEditor:
    """Applies a limit and `redact` to one tool's result. A huge result is cut first, so that it is copied once."""

    max_bytes: int
    redact: Callable[[str], str]

    def edit_text(self, text: str, size: int | None = None) -> str:
        """`size` is that of the whole text in bytes, if `text` is only its beginning."""
        limit = self.max_bytes
        if len(text) > limit + _LONGEST_SECRET:
            size = size or (len(text) if text.isascii() else len(text.encode(errors="replace")))
            text = text[: limit + _LONGEST_SECRET]
        text = self.redact(well_formed(text))
        if len(data := text.encode()) <= limit and size is None:
            return text
        kept = data[:limit].decode(errors="ignore")
        return f"{kept}\n[Truncated: these are the first {limit} of {size or len(data)} bytes.]"

    def edit(self, output: Any) -> Any:
        """Data becomes text if it has to be changed."""
        if isinstance(output, str):
            return self.edit_text(output)
        if isinstance(output, ToolReturn):
            wrapped = cast("ToolReturn[Any]", output)
            content = wrapped.content and self.edit(wrapped.content)
            return replace(wrapped, return_value=self.edit(wrapped.return_value), content=content)
        original: Any = output
        items = cast("list[Any]", output) if isinstance(output, list) else [output]
        if not (files := [item for item in items if isinstance(item, BinaryContent)]):
            return self._edit_data(original)
        data = [item for item in items if not isinstance(item, BinaryContent)]
        return original if (edited := self._edit_data(data)) is data else [edited, *files]

    def _edit_data(self, data: Any) -> Any:
        if (cut := self._cut_if_huge(data)) is not None:
            return cut
        try:  # an encoding error would fail the turn after the tool had taken effect
            ToolReturnPart("", data).model_response_str()
        except ValueError:
            data = as_json(data)
        text = as_text(data)
        return data if (edited := self.edit_text(text)) == text else edited

    def _cut_if_huge(self, data: Any) -> str | None:
        most = self.max_bytes + _LONGEST_SECRET
        if isinstance(data, bytes) and len(data) > most:
            return self.edit_text(to_json(data[:most], bytes_mode="base64").decode(), len(data))
        try:
            encoded = to_json(data, bytes_mode="base64", inf_nan_mode="strings", fallback=str)
        except ValueError:
            return None
        return self.edit_text(encoded[:most].decode(errors="ignore"), len(encoded)) if len(encoded) > most else None


def with_model_files(output: Any, limit: int) -> Any:
    """A tool's output with its files as pydantic-ai's, after its values. One that is too large becomes a note."""
    if isinstance(output, ToolReturn):
        wrapped = cast("ToolReturn[Any]", output)
        return replace(wrapped, return_value=with_model_files(wrapped.return_value, limit))
    values, files = split_files(output)
    for file in files:
        problem = size_problem(file, limit)
        values.append(f"[{problem} No one gets it.]" if problem else message_conversion.file_content(file))
    return values if len(values) > 1 else values[0]
