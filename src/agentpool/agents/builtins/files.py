"""The tools that read and search the session's folder.

One file, as a run sees it: through its editor if that lends files, and otherwise on the server's disk.

The tools that change files. Each change is worked out before its approval, to show it, and again when it is made.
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

from agentpool.agents.tool_executor import ToolExecutor
from agentpool.environment import files, search
from agentpool.environment.execution import EnvironmentUnavailable, ExecutionEnvironment
from agentpool.environment.files import BOM, check_size, lines_of, with_endings_of
from agentpool.environment.folders import SessionFolder
from agentpool.errors import AgentPoolError, Conflict, InvalidRequest, NotFound
from agentpool.messages import FileChange, ToolCall, well_formed


@dataclass(frozen=True, slots=True)
class SessionFile:
    path: Path
    workspace: ExecutionEnvironment | None

    async def read(self) -> str | None:
        """None if there is no such file. Raises `InvalidRequest` if it is binary or huge."""
        saved = await asyncio.to_thread(files.read_text, self.path)  # first, so that no editor loads such a file
        if self.workspace is None:
            return saved
        try:
            text = well_formed(await self.workspace.read_text(self.path))
        except (EnvironmentUnavailable, FileNotFoundError):
            return saved
        files.check_size(self.path, len(text.encode()))
        return text

    async def write(self, text: str) -> None:
        if self.workspace is not None:
            with contextlib.suppress(EnvironmentUnavailable):
                await self.workspace.write_text(self.path, text)
                return
        await asyncio.to_thread(files.write_text, self.path, text)


PAGE_LINES = 2000
PAGE_SIZE = 50_000
LONGEST_LINE = 2000
READS = {"idempotent": True, "kind": "read", "path_argument": "filePath"}
SEARCHES = {"idempotent": True, "kind": "search", "path_argument": "path"}


class FileTools:
    def __init__(self, hidden: tuple[str, ...], root: Path | None = None) -> None:
        self._hidden = hidden
        self._root = root

    def tools(self) -> list[Tool[Any]]:
        return [
            Tool(self.read, metadata=READS),
            Tool(self.list_folder, name="list", metadata=SEARCHES),
            Tool(self.glob, metadata=SEARCHES),
            Tool(self.grep, metadata=SEARCHES),
        ]

    async def open(self, calls: ToolExecutor, name: str) -> SessionFile:
        folder = await self._folder(calls)
        return SessionFile(await asyncio.to_thread(folder.resolve, name), calls.turn.run.workspace)

    async def read(
        self,
        ctx: RunContext[ToolExecutor],
        filePath: str,
        offset: Annotated[int, Field(ge=0)] = 1,
        limit: Annotated[int, Field(gt=0)] = PAGE_LINES,
    ) -> str:
        """Read a text file. Each line comes after its number and a tab, which are not part of the file.

        Args:
            filePath: A path from the session's folder, or an absolute one inside it.
            offset: The number of the first line to read.
            limit: How many lines to read.
        """
        if (text := await (await self.open(ctx.deps, filePath)).read()) is None:
            raise NotFound(f"There is no file {filePath}.")
        return await asyncio.to_thread(page_of, text, max(offset, 1), limit)

    async def list_folder(self, ctx: RunContext[ToolExecutor], path: str = ".") -> str:
        """List what a folder holds. The names of folders end in a slash.

        Args:
            path: The folder. Default: the session's.
        """
        return await asyncio.to_thread(search.list_folder, await self._folder(ctx.deps), path)

    async def glob(self, ctx: RunContext[ToolExecutor], pattern: str, path: str = ".") -> str:
        """Find files by name. What .gitignore lists is skipped, unless `path` leads into it.

        Args:
            pattern: Such as `src/**/*.{ts,tsx}`. Without a slash, it matches names at any depth.
            path: The folder to search. Default: the session's.
        """
        return await asyncio.to_thread(search.glob, await self._folder(ctx.deps), pattern, path)

    async def grep(
        self, ctx: RunContext[ToolExecutor], pattern: str, path: str = ".", include: str | None = None
    ) -> str:
        """Find the lines that match a regular expression. What .gitignore lists is skipped, unless `path` names it.

        Args:
            pattern: In ripgrep's syntax, which has no look-around. Start it with `(?i)` to ignore case.
            path: The file or folder to search. Default: the session's folder.
            include: Search only files that match this, such as `*.py`.
        """
        return await asyncio.to_thread(search.grep, await self._folder(ctx.deps), pattern, path, include)

    async def _folder(self, calls: ToolExecutor) -> SessionFolder:
        run = calls.turn.run
        return replace(await run.host.folder(run.caller, run.session.cwd, self._root), hidden=self._hidden)


def page_of(text: str, first: int, limit: int) -> str:
    if not (lines := lines_of(text)):
        return "The file is empty."
    if first > len(lines):
        raise InvalidRequest(f"The file has only {len(lines)} lines.")
    page: list[str] = []
    size = 0
    for number, line in enumerate(lines[first - 1 : first - 1 + min(limit, PAGE_LINES)], first):
        rest = f" [{len(line) - LONGEST_LINE:,} more characters are left out]" if len(line) > LONGEST_LINE else ""
        page.append(f"{number}\t{line[:LONGEST_LINE]}{rest}")
        if (size := size + len(page[-1])) > PAGE_SIZE:
            break
    if (following := first + len(page)) <= len(lines):
        page.append(f"(The file has {len(lines)} lines. Read on with offset={following}.)")
    return "\n".join(page)


_LOCKS: WeakValueDictionary[Path, asyncio.Lock] = WeakValueDictionary()
"""Members and sessions that work side by side must not lose each other's edits."""


class PlannedEdit(Protocol):
    """A tool's arguments, and what they make of a file's text."""

    @property
    def filePath(self) -> str: ...

    def apply(self, path: Path, old: str | None) -> str:
        """Runs in a thread. Raises an `AgentPoolError` if the change cannot be made."""
        ...


@dataclass(frozen=True, slots=True)
class _Write:
    filePath: str
    content: str

    def apply(self, path: Path, old: str | None) -> str:
        if not old:
            return self.content
        return BOM * old.startswith(BOM) + with_endings_of(old, self.content.removeprefix(BOM))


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
        found, replacement = with_endings_of(old, self.oldString), with_endings_of(old, self.newString)
        if found not in old and "\n" in found:  # the file's line endings may be mixed
            other = "\n" if "\r\n" in found else "\r\n"
            found, replacement = with_endings_of(other, found), with_endings_of(other, replacement)
        if (start := old.find(found)) < 0:
            raise InvalidRequest(f"oldString is not in {self.filePath}, so nothing was changed. Read the file again.")
        if not self.replaceAll and old.find(found, start + 1) >= 0:
            raise InvalidRequest(
                f"oldString is in {self.filePath} more than once, so nothing was changed. "
                "Add some of the lines around it, or set replaceAll."
            )
        check_size(path, len(old) + old.count(found) * (len(replacement) - len(found)))
        return old.replace(found, replacement)


class EditTools:
    def __init__(self, files: FileTools) -> None:
        self._files = files

    def tools(self, *, gated: bool) -> list[Tool[Any]]:
        return [self.tool(self.write, _Write, gated=gated), self.tool(self.edit, _Edit, gated=gated)]

    def tool(self, function: Callable[..., Any], shape: Callable[..., PlannedEdit], *, gated: bool) -> Tool[Any]:
        """`shape` takes the arguments that `function` does, and gives the change that it will `make`."""
        return Tool(
            function,
            args_validator=self._previewer(shape) if gated else None,
            requires_approval=gated,
            sequential=True,
            metadata={"kind": "edit", "path_argument": "filePath"},
        )

    async def write(self, ctx: RunContext[ToolExecutor], filePath: str, content: str) -> str:
        """Create a text file with its folders, or replace all that a file holds.

        Args:
            filePath: A path from the session's folder, or an absolute one inside it.
            content: The whole text.
        """
        change = await self.make(ctx.deps, _Write(filePath, content))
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
        await self.make(ctx.deps, _Edit(filePath, oldString, newString, replaceAll))
        return f"Edited {filePath}."

    def _previewer(self, shape: Callable[..., PlannedEdit]) -> Callable[..., Any]:
        """No one is asked to approve a change that cannot be made."""

        async def preview(ctx: RunContext[ToolExecutor], **arguments: Any) -> None:
            calls, wanted = ctx.deps, shape(**arguments)
            if not (call := calls.pending(ctx.tool_call_id)) or calls.turn.answer(call.id):
                return
            try:
                change = await _work_out(await self._files.open(calls, wanted.filePath), wanted)
            except AgentPoolError as error:
                raise ToolFailed(well_formed(str(error))) from error
            calls.previews[call.id] = (change,)
            calls.turn.remember(_seen(call, change), _digest(change.old))

        return preview

    async def make(self, calls: ToolExecutor, wanted: PlannedEdit) -> FileChange:
        document = await self._files.open(calls, wanted.filePath)
        async with _LOCKS.setdefault(document.path, asyncio.Lock()):
            change = await _work_out(document, wanted)
            seen = calls.turn.recall(_seen(calls.running, change))
            if not isinstance(wanted, _Edit) and seen not in (None, _digest(change.old)):
                raise Conflict(f"{wanted.filePath} changed while the approval was open, so it was left as it is.")
            await document.write(change.new)
        calls.report(changes=(change,))
        return change


async def work_out_write(document: SessionFile, text: str) -> FileChange:
    """What `overwrite` would do now."""
    return await _work_out(document, _Write(str(document.path), text))


async def overwrite(document: SessionFile, text: str, seen: str | None) -> None:
    """Write for an agent whose tools are its own. Raises `Conflict` unless the file still holds `seen`."""
    async with _LOCKS.setdefault(document.path, asyncio.Lock()):
        if (change := await work_out_write(document, text)).old not in (seen, change.new):
            raise Conflict(f"{document.path} changed while the approval was open, so it was left as it is.")
        await document.write(change.new)


async def _work_out(document: SessionFile, wanted: PlannedEdit) -> FileChange:
    old = await document.read()
    new = well_formed(await asyncio.to_thread(wanted.apply, document.path, old))
    if "\0" in new:
        raise InvalidRequest("A text file cannot hold a null character.")
    check_size(document.path, len(new.encode()))
    return FileChange(well_formed(str(document.path)), old, new)


def _seen(call: ToolCall, change: FileChange) -> str:
    """The journal's key for the text that an approval showed."""
    return f"{call.id}.seen.{_digest(change.path)}"


def _digest(text: str | None) -> str:
    return "absent" if text is None else hashlib.sha256(text.encode()).hexdigest()
