"""The tools that check and format Python in the session's folder, and find definitions there.

Checking and formatting Python with Ruff, which gets the text as its input and changes no file. It blocks.
"""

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

from agentpool.agents.builtins.files import READS, SEARCHES, EditTools, FileTools
from agentpool.agents.tool_executor import ToolExecutor
from agentpool.environment.files import BOM
from agentpool.environment.search import MAX_RESULTS
from agentpool.errors import InvalidRequest, NotFound
from agentpool.extras import install_advice
from agentpool.tools.functions import ToolSetupError

_TIME = 30  # seconds


class RuffLinter:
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
        """Raises `InvalidRequest` if Ruff cannot do it. `path` decides which project's settings apply."""
        if path.suffix not in (".py", ".pyi"):
            raise InvalidRequest(f"{path.name} is not a Python file, and only those can be checked or formatted.")
        command = [self._program, *arguments, "--no-cache", "--no-force-exclude", f"--stdin-filename={path}"]
        try:
            done = subprocess.run(
                command, input=text.encode(), capture_output=True, cwd=path.parent, env={}, timeout=_TIME, check=True
            )
        except subprocess.CalledProcessError:
            # Its message quotes the settings, and they may extend a file that the model is not to see.
            raise InvalidRequest(f"{path.name} has a syntax error, or its project's Ruff settings are wrong.") from None
        except (subprocess.TimeoutExpired, OSError) as error:
            raise InvalidRequest(f"Ruff could not be run on {path.name} ({type(error).__name__}).") from error
        return done.stdout.decode()


_MODIFIERS = r"(?:(?:[a-z]+|pub\(\w+\))\s+)*"
_KEYWORDS = "class|const|def|enum|fn|fun|func|function|interface|module|struct|trait|type"
_RECEIVER = r"(?:\([^)]*\)\s*)?"  # of a method in Go


@dataclass(frozen=True, slots=True)
class _Format:
    linter: RuffLinter
    filePath: str

    def apply(self, path: Path, old: str | None) -> str:
        if old is None:
            raise NotFound(f"There is no file {self.filePath}.")
        new = BOM * old.startswith(BOM) + self.linter.format(path, old.removeprefix(BOM))
        if new == old:
            raise InvalidRequest(f"{self.filePath} is formatted already, so nothing was changed.")
        return new


class CodeTools:
    def __init__(self, files: FileTools) -> None:
        self._files = files
        self._edits = EditTools(files)
        self._linter = RuffLinter()

    def readers(self) -> list[Tool[Any]]:
        return [Tool(self.check_code, metadata=READS), Tool(self.find_definition, metadata=SEARCHES)]

    def formatter(self, *, gated: bool) -> Tool[Any]:
        return self._edits.tool(self.format_code, partial(_Format, self._linter), gated=gated)

    async def check_code(self, ctx: RunContext[ToolExecutor], filePath: str) -> str:
        """Find syntax errors and likely mistakes in a Python file, with Ruff. Each comes after its line and column.

        Args:
            filePath: A path from the session's folder, or an absolute one inside it.
        """
        document = await self._files.open(ctx.deps, filePath)
        if (text := await document.read()) is None:
            raise NotFound(f"There is no file {filePath}.")
        findings = await asyncio.to_thread(self._linter.check, document.path, text)
        if len(findings) > MAX_RESULTS:
            findings[MAX_RESULTS:] = [f"({len(findings) - MAX_RESULTS} more are left out.)"]
        return "\n".join(findings) or "Ruff found no mistake."

    async def format_code(self, ctx: RunContext[ToolExecutor], filePath: str) -> str:
        """Format a Python file with Ruff, and save it.

        Args:
            filePath: A path from the session's folder, or an absolute one inside it.
        """
        await self._edits.make(ctx.deps, _Format(self._linter, filePath))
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
