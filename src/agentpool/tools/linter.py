"""Checking and formatting Python with Ruff, which gets the text as its input and changes no file. It blocks."""

from __future__ import annotations

import json
import subprocess
from pathlib import Path

from agentpool.errors import InvalidRequest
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
