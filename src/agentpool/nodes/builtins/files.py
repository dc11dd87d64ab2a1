"""The tools that read and search the session's folder."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field
from pydantic_ai import RunContext, Tool

from agentpool.errors import InvalidRequest, NotFound
from agentpool.nodes.builtins.documents import SessionFile
from agentpool.nodes.calls import ToolExecutor
from agentpool.tools import file_search
from agentpool.tools.folders import SessionFolder
from agentpool.tools.texts import lines_of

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
