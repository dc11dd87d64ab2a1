"""The tools that read, search and change the files in a session's folder.

A change is computed twice: before its approval, as the preview, and again when it is made.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Protocol
from weakref import WeakValueDictionary

from pydantic import Field
from pydantic_ai import RunContext, Tool
from pydantic_ai.exceptions import ToolFailed

from agentpool.agents.builtins import file_search
from agentpool.agents.tool_executor import ToolExecutor
from agentpool.decoding import lines_of, well_formed
from agentpool.environment import files
from agentpool.environment.execution import EnvironmentUnavailable, ExecutionEnvironment
from agentpool.environment.files import BOM, check_size, match_line_endings
from agentpool.environment.folders import SessionFolder
from agentpool.errors import AgentPoolError, Conflict, InvalidRequest, NotFound
from agentpool.messages import FileChange, ToolCall, ToolKind

_PAGE_LINES = 2000
_PAGE_SIZE = 50_000
_MAX_LINE_LENGTH = 2000

_LOCKS: WeakValueDictionary[Path, asyncio.Lock] = WeakValueDictionary()
"""One for each file that is being changed, so that concurrent members and sessions lose none of each other's edits."""


@dataclass(frozen=True, slots=True)
class SessionFile:
    """A file as a run sees it: through its execution environment if that offers files, or else on the server's disk."""

    path: Path
    environment: ExecutionEnvironment | None

    async def read(self) -> str | None:
        """None if there is no such file. Raises `InvalidRequest` if it is binary or huge."""
        saved = await asyncio.to_thread(files.read_text, self.path)  # first, so no editor loads a binary or huge file
        if self.environment is None:
            return saved
        try:
            text = well_formed(await self.environment.read_text(self.path))
        except (EnvironmentUnavailable, FileNotFoundError):
            return saved
        check_size(self.path, len(text.encode()))
        return text

    async def write(self, text: str) -> None:
        if self.environment is not None:
            with contextlib.suppress(EnvironmentUnavailable):
                await self.environment.write_text(self.path, text)
                return
        await asyncio.to_thread(files.write_text, self.path, text)


async def preview_write(file: SessionFile, text: str) -> FileChange:
    """The change that `overwrite` would make now."""
    return await _compute_change(file, _Write(str(file.path), text))


async def overwrite(file: SessionFile, text: str, expected: str | None) -> None:
    """Write for an agent that runs its own tools. Raises `Conflict` unless the file still holds `expected`."""
    async with _LOCKS.setdefault(file.path, asyncio.Lock()):
        if (change := await preview_write(file, text)).old not in (expected, change.new):
            raise Conflict(f"{file.path} changed while the approval was open, so it was left as it is.")
        await file.write(change.new)


class PlannedEdit(Protocol):
    """A tool call's arguments, as a change to a file's text."""

    @property
    def filePath(self) -> str: ...

    def apply(self, path: Path, old: str | None) -> str:
        """The new text. Runs in a thread, and raises an `AgentPoolError` if the change cannot be made."""
        ...


@dataclass(frozen=True, slots=True)
class _Write:
    filePath: str
    content: str

    def apply(self, path: Path, old: str | None) -> str:
        if not old:
            return self.content
        return BOM * old.startswith(BOM) + match_line_endings(old, self.content.removeprefix(BOM))


@dataclass(frozen=True, slots=True)
class _Edit:
    filePath: str
    oldString: str
    newString: str
    replaceAll: bool

    def apply(self, path: Path, old: str | None) -> str:
        if old is None:
            raise NotFound(f"There is no file {self.filePath}. To create one, use write.")
        if not self.oldString or self.oldString == self.newString:
            raise InvalidRequest("oldString must not be empty, and must differ from newString.")
        found, replacement = match_line_endings(old, self.oldString), match_line_endings(old, self.newString)
        if found not in old and "\n" in found:  # the file's line endings may be mixed
            other = "\n" if "\r\n" in found else "\r\n"
            found, replacement = match_line_endings(other, found), match_line_endings(other, replacement)
        if (start := old.find(found)) < 0:
            raise InvalidRequest(f"oldString is not in {self.filePath}, so nothing was changed. Read the file again.")
        if not self.replaceAll and old.find(found, start + 1) >= 0:
            raise InvalidRequest(
                f"oldString is in {self.filePath} more than once, so nothing was changed. "
                "Add some of the lines around it, or set replaceAll."
            )
        check_size(path, len(old) + old.count(found) * (len(replacement) - len(found)))
        return old.replace(found, replacement)


class FileTools:
    """The file tools for the session's folder, or for `root`. They cannot see names that match a `hidden` pattern."""

    def __init__(self, hidden: tuple[str, ...], root: Path | None = None) -> None:
        self._hidden = hidden
        self._root = root

    def readers(self) -> list[Tool[Any]]:
        searches = {"list": self.list_folder, "glob": self.glob, "grep": self.grep}
        return [self.read_tool(self.read), *(self.search_tool(function, name) for name, function in searches.items())]

    def writers(self) -> list[Tool[Any]]:
        return [self.edit_tool(self.write, _Write), self.edit_tool(self.edit, _Edit)]

    def read_tool(self, function: Callable[..., Any]) -> Tool[Any]:
        return Tool(function, metadata=self._metadata("read", "filePath"))

    def search_tool(self, function: Callable[..., Any], name: str | None = None) -> Tool[Any]:
        return Tool(function, name=name, metadata=self._metadata("search", "path"))

    def edit_tool(self, function: Callable[..., Any], plan: Callable[..., PlannedEdit]) -> Tool[Any]:
        """`plan` takes the same arguments as `function`, and returns the edit that `function` passes to `apply`."""

        async def preview(ctx: RunContext[ToolExecutor], **arguments: Any) -> None:
            """Runs before the approval, so that no one is asked about a change that cannot be made."""
            executor, edit = ctx.deps, plan(**arguments)
            if not (call := executor.call_to_preview(ctx)):
                return
            try:
                change = await _compute_change(await self.open(executor, edit.filePath), edit)
            except AgentPoolError as error:
                raise ToolFailed(str(error)) from error
            executor.approvals.previews[call.id] = (change,)
            executor.turn.remember(_previewed_key(call, change), _digest(change.old))

        return Tool(function, args_validator=preview, sequential=True, metadata=self._metadata("edit", "filePath"))

    async def open(self, executor: ToolExecutor, name: str) -> SessionFile:
        folder = await self._folder(executor)
        return SessionFile(await asyncio.to_thread(folder.resolve, name), executor.turn.run.environment)

    async def read_text(self, executor: ToolExecutor, name: str) -> tuple[Path, str]:
        """A file's real path and its text. Raises `NotFound` if there is no such file."""
        file = await self.open(executor, name)
        if (text := await file.read()) is None:
            raise NotFound(f"There is no file {name}.")
        return file.path, text

    async def apply(self, executor: ToolExecutor, edit: PlannedEdit) -> FileChange:
        """Make an edit. Raises `Conflict` if it would replace the whole of a file that changed since its preview."""
        file = await self.open(executor, edit.filePath)
        async with _LOCKS.setdefault(file.path, asyncio.Lock()):
            change = await _compute_change(file, edit)
            previewed = executor.turn.recall(_previewed_key(executor.current_call, change))
            if not isinstance(edit, _Edit) and previewed not in (None, _digest(change.old)):
                raise Conflict(f"{edit.filePath} changed while the approval was open, so it was left as it is.")
            await file.write(change.new)
        executor.add_result_details(changes=(change,))
        return change

    async def read(
        self,
        ctx: RunContext[ToolExecutor],
        filePath: str,
        offset: Annotated[int, Field(ge=0)] = 1,
        limit: Annotated[int, Field(gt=0)] = _PAGE_LINES,
    ) -> str:
        """Read a text file. Each line comes after its number and a tab, which are not part of the file.

        Args:
            filePath: A path from the session's folder, or an absolute one inside it.
            offset: The number of the first line to read.
            limit: How many lines to read.
        """
        _, text = await self.read_text(ctx.deps, filePath)
        return await asyncio.to_thread(_numbered_page, text, max(offset, 1), limit)

    async def list_folder(self, ctx: RunContext[ToolExecutor], path: str = ".") -> str:
        """List what a folder holds. The names of folders end in a slash.

        Args:
            path: The folder. Default: the session's.
        """
        return await asyncio.to_thread(file_search.list_folder, await self._folder(ctx.deps), path)

    async def glob(self, ctx: RunContext[ToolExecutor], pattern: str, path: str = ".") -> str:
        """Find files by name. What .gitignore lists is skipped, unless `path` leads into it.

        Args:
            pattern: Such as `src/**/*.{ts,tsx}`. Without a slash, it matches names at any depth.
            path: The folder to search. Default: the session's.
        """
        return await asyncio.to_thread(file_search.glob, await self._folder(ctx.deps), pattern, path)

    async def grep(
        self, ctx: RunContext[ToolExecutor], pattern: str, path: str = ".", include: str | None = None
    ) -> str:
        """Find the lines that match a regular expression. What .gitignore lists is skipped, unless `path` names it.

        Args:
            pattern: In ripgrep's syntax, which has no look-around. Start it with `(?i)` to ignore case.
            path: The file or folder to search. Default: the session's folder.
            include: Search only files that match this, such as `*.py`.
        """
        return await asyncio.to_thread(file_search.grep, await self._folder(ctx.deps), pattern, path, include)

    async def write(self, ctx: RunContext[ToolExecutor], filePath: str, content: str) -> str:
        """Create a text file with its folders, or replace all that a file holds.

        Args:
            filePath: A path from the session's folder, or an absolute one inside it.
            content: The whole text.
        """
        change = await self.apply(ctx.deps, _Write(filePath, content))
        return f"{'Created' if change.old is None else 'Wrote'} {filePath}."

    async def edit(
        self, ctx: RunContext[ToolExecutor], filePath: str, oldString: str, newString: str, replaceAll: bool = False
    ) -> str:
        """Replace a piece of text in a file.

        Args:
            filePath: A path from the session's folder, or an absolute one inside it.
            oldString: The text exactly as the file has it, without line numbers. It must be there only once.
            newString: What takes its place.
            replaceAll: Replace it wherever it is.
        """
        await self.apply(ctx.deps, _Edit(filePath, oldString, newString, replaceAll))
        return f"Edited {filePath}."

    def _metadata(self, kind: ToolKind, path_argument: str) -> dict[str, Any]:
        """`ToolExecutor.describe` reads this to tell clients which file a call concerns."""
        root = self._root and str(self._root)
        return {"kind": kind, "idempotent": kind != "edit", "path_argument": path_argument, "root": root}

    async def _folder(self, executor: ToolExecutor) -> SessionFolder:
        run = executor.turn.run
        return replace(await run.host.folder(run.caller, run.session.cwd, self._root), hidden=self._hidden)


def _numbered_page(text: str, first: int, limit: int) -> str:
    if not (lines := lines_of(text)):
        return "The file is empty."
    if first > len(lines):
        raise InvalidRequest(f"The file has only {len(lines)} lines.")
    page: list[str] = []
    size = 0
    for number, line in enumerate(lines[first - 1 : first - 1 + min(limit, _PAGE_LINES)], first):
        omitted = len(line) - _MAX_LINE_LENGTH
        rest = f" [{omitted:,} more characters are left out]" if omitted > 0 else ""
        page.append(f"{number}\t{line[:_MAX_LINE_LENGTH]}{rest}")
        if (size := size + len(page[-1])) > _PAGE_SIZE:
            break
    if (following := first + len(page)) <= len(lines):
        page.append(f"(The file has {len(lines)} lines. Read on with offset={following}.)")
    return "\n".join(page)


async def _compute_change(file: SessionFile, edit: PlannedEdit) -> FileChange:
    old = await file.read()
    new = well_formed(await asyncio.to_thread(edit.apply, file.path, old))
    if "\0" in new:
        raise InvalidRequest("A text file cannot hold a null character.")
    check_size(file.path, len(new.encode()))
    return FileChange(str(file.path), old, new)


def _previewed_key(call: ToolCall, change: FileChange) -> str:
    """The journal key for the digest of the text that a call's preview was based on."""
    return f"{call.id}.seen.{_digest(change.path)}"


def _digest(text: str | None) -> str:
    return "absent" if text is None else hashlib.sha256(text.encode()).hexdigest()
