"""Undoes and redoes the file changes that a transcript records. The effects of shell commands are not recorded."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

from agentpool.environment.files import delete_file, read_text, write_text
from agentpool.environment.folders import SessionFolder
from agentpool.errors import Conflict
from agentpool.messages import FileChange, Message


def net_changes(messages: Iterable[Message]) -> list[FileChange]:
    """Each file that these messages changed, as it was before the first of them and after the last."""
    return [FileChange(name, history[0].old, history[-1].new) for name, history in _histories(messages).items()]


def _histories(messages: Iterable[Message]) -> dict[str, list[FileChange]]:
    histories: dict[str, list[FileChange]] = {}
    for message in sorted(messages, key=lambda message: message.created_at):
        for change in (change for result in message.results for change in result.changes):
            histories.setdefault(change.path, []).append(change)
    return histories


def restore_files(folder: SessionFolder, messages: Sequence[Message], *, undo: bool) -> None:
    """Put the files back as they were before these messages or, without `undo`, after them. This blocks.

    An undo deletes the files that the messages created. Pass the messages of child sessions too, in any order.

    Raises:
        Conflict: Someone else has changed one of the files. No file was touched.
        Forbidden, InvalidRequest: A file is outside the folder, or cannot be written. No file was touched.
    """
    histories = _histories(messages)
    restores: list[tuple[Path, str | None, str | None]] = []
    for change in net_changes(messages):
        path = folder.resolve(change.path)
        before, after = (change.new, change.old) if undo else (change.old, change.new)
        if (current := read_text(path)) == after:
            continue
        if current != before or any(earlier.new != later.old for earlier, later in pairwise(histories[change.path])):
            raise Conflict(f"{folder.name_of(path)} was also changed by someone else, so no file was restored.")
        restores.append((path, before, after))
    with ExitStack() as rollback:
        for path, before, after in restores:
            _write_or_delete(path, after)
            rollback.callback(_write_or_delete, path, before)
        rollback.pop_all()


def _write_or_delete(path: Path, text: str | None) -> None:
    return delete_file(path) if text is None else write_text(path, text)
