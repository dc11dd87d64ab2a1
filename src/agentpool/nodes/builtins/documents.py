"""One file, as a run sees it: through its editor if that lends files, and otherwise on the server's disk."""

from __future__ import annotations

import asyncio
import contextlib
from dataclasses import dataclass
from pathlib import Path

from agentpool.messages import well_formed
from agentpool.tools import texts
from agentpool.tools.workspace import EnvironmentUnavailable, ExecutionEnvironment


@dataclass(frozen=True, slots=True)
class SessionFile:
    path: Path
    workspace: ExecutionEnvironment | None

    async def read(self) -> str | None:
        """None if there is no such file. Raises `InvalidRequest` if it is binary or huge."""
        saved = await asyncio.to_thread(texts.read_text, self.path)  # first, so that no editor loads such a file
        if self.workspace is None:
            return saved
        try:
            text = well_formed(await self.workspace.read_text(self.path))
        except (EnvironmentUnavailable, FileNotFoundError):
            return saved
        texts.check_size(self.path, len(text.encode()))
        return text

    async def write(self, text: str) -> None:
        if self.workspace is not None:
            with contextlib.suppress(EnvironmentUnavailable):
                await self.workspace.write_text(self.path, text)
                return
        await asyncio.to_thread(texts.write_text, self.path, text)
