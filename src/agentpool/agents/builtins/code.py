"""The tools that check and format Python with Ruff, and find definitions in the session's folder."""

from __future__ import annotations

import asyncio
import json
import subprocess
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field
from pydantic_ai import RunContext, Tool

from agentpool.agents.builtins.file_search import MAX_RESULTS
from agentpool.agents.builtins.files import FileTools
from agentpool.agents.tool_executor import ToolExecutor
from agentpool.environment.files import BOM
from agentpool.errors import InvalidRequest, NotFound
from agentpool.extras import install_advice
from agentpool.tools.functions import ToolSetupError

_RUFF_TIMEOUT = 30  # seconds
_MODIFIERS = r"(?:(?:[a-z]+|pub\(\w+\))\s+)*"
_KEYWORDS = "class|const|def|enum|fn|fun|func|function|interface|module|struct|trait|type"
_RECEIVER = r"(?:\([^)]*\)\s*)?"  # of a method in Go


class CodeTools:
    def __init__(self, files: FileTools) -> None:
        self._files = files
        self._ruff = _Ruff()

    def readers(self) -> list[Tool[Any]]:
        return [self._files.read_tool(self.check_code), self._files.search_tool(self.find_definition)]

    def writers(self) -> list[Tool[Any]]:
        return [self._files.edit_tool(self.format_code, partial(_Format, self._ruff))]

    async def check_code(self, ctx: RunContext[ToolExecutor], filePath: str) -> str:
        """Find syntax errors and likely mistakes in a Python file, with Ruff. Each comes after its line and column.

        Args:
            filePath: A path from the session's folder, or an absolute one inside it.
        """
        path, text = await self._files.read_text(ctx.deps, filePath)
        findings = await asyncio.to_thread(self._ruff.check, path, text)
        if len(findings) > MAX_RESULTS:
            findings[MAX_RESULTS:] = [f"({len(findings) - MAX_RESULTS} more are left out.)"]
        return "\n".join(findings) or "Ruff found no mistake."

    async def format_code(self, ctx: RunContext[ToolExecutor], filePath: str) -> str:
        """Format a Python file with Ruff, and save it.

        Args:
            filePath: A path from the session's folder, or an absolute one inside it.
        """
        await self._files.apply(ctx.deps, _Format(self._ruff, filePath))
        return f"Formatted {filePath}."

    async def find_definition(
        self, ctx: RunContext[ToolExecutor], name: Annotated[str, Field(pattern=r"^\w+$")], path: str = "."
    ) -> str:
        """Find the lines that define a name with a keyword such as def, class, function, fn, func or type.

        Args:
            name: The name alone, without its module or class.
            path: The file or folder to search. Default: the session's folder.
        """
        return await self._files.grep(ctx, rf"^\s*{_MODIFIERS}(?:{_KEYWORDS})\s+{_RECEIVER}{name}\b", path)


class _Ruff:
    """Runs Ruff on a text, without changing any file. Its methods block."""

    def __init__(self) -> None:
        """Raises `ToolSetupError` if the extra is missing."""
        try:
            from ruff import find_ruff_bin  # pyright: ignore[reportMissingTypeStubs]

            self._program = find_ruff_bin()
        except (ImportError, FileNotFoundError) as error:
            raise ToolSetupError(f"this toolset {install_advice('code')}") from error

    def check(self, path: Path, text: str) -> list[str]:
        """A line for each finding."""
        output = self._run(path, text, "check", "--no-fix", "--no-fix-only", "--exit-zero", "--output-format=json")
        return [
            f"{found['location']['row']}:{found['location']['column']}: {found['code']} {found['message']}"
            for found in json.loads(output)
        ]

    def format(self, path: Path, text: str) -> str:
        return self._run(path, text, "format")

    def _run(self, path: Path, text: str, *arguments: str) -> str:
        """Raises `InvalidRequest` if Ruff fails. `path` decides which project's settings apply."""
        if path.suffix not in (".py", ".pyi"):
            raise InvalidRequest(f"{path.name} is not a Python file, and only those can be checked or formatted.")
        command = [self._program, *arguments, "--no-cache", "--no-force-exclude", f"--stdin-filename={path}"]
        try:
            process = subprocess.run(
                command,
                input=text.encode(),
                capture_output=True,
                cwd=path.parent,
                env={},
                timeout=_RUFF_TIMEOUT,
                check=True,
            )
        except subprocess.CalledProcessError:
            # Ruff's message quotes its settings, which may extend a file that the model must not see.
            raise InvalidRequest(f"{path.name} has a syntax error, or its project's Ruff settings are wrong.") from None
        except (subprocess.TimeoutExpired, OSError) as error:
            raise InvalidRequest(f"Ruff could not be run on {path.name} ({type(error).__name__}).") from error
        return process.stdout.decode()


@dataclass(frozen=True, slots=True)
class _Format:
    ruff: _Ruff
    filePath: str

    def apply(self, path: Path, old: str | None) -> str:
        if old is None:
            raise NotFound(f"There is no file {self.filePath}.")
        new = BOM * old.startswith(BOM) + self.ruff.format(path, old.removeprefix(BOM))
        if new == old:
            raise InvalidRequest(f"{self.filePath} is formatted already, so nothing was changed.")
        return new
