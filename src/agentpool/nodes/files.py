"""Finds the files in what a tool or an agent returns, and checks their size."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, cast

from pydantic import ByteSize
from pydantic_ai import BinaryContent

from agentpool.errors import RunError
from agentpool.messages import File
from agentpool.models.message_conversion import stored_file


def as_file(value: object) -> File | None:
    """The value as a file, if it is ours or pydantic-ai's."""
    if isinstance(value, BinaryContent):
        return stored_file(value)
    return value if isinstance(value, File) else None


def split_files(output: Any) -> tuple[list[Any], list[File]]:
    """The values and the files in an output: a file, or a list, tuple or dict with files among its items.

    A dict keeps its keys, with a file's name in place of the file. An output without files is the only value.
    """
    if isinstance(output, dict):
        fields = cast("dict[Any, Any]", output)
        found = {key: file.identified() for key, value in fields.items() if (file := as_file(value))}
        return [fields | {key: file.name for key, file in found.items()} if found else fields], [*found.values()]
    items = cast("list[Any]", output) if isinstance(output, list | tuple) else [output]
    if not (files := [file for item in items if (file := as_file(item))]):
        return [output], []
    return [item for item in items if not isinstance(item, File | BinaryContent)], files


def size_problem(file: File, limit: int) -> str | None:
    """Why a file cannot be kept, or None if it can."""
    if (size := len(file.data or b"")) <= limit:
        return None
    most = ByteSize(limit).human_readable(decimal=True)
    return f"The file {file.name or file.media_type} has {size} bytes, and limits.max_file_size allows {most}."


def check_sizes(files: Iterable[File], limit: int) -> None:
    """Raises `RunError` if a file is too large."""
    for file in files:
        if problem := size_problem(file, limit):
            raise RunError(problem, "limit_exceeded")
