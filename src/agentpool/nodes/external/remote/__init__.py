"""What agents behind an HTTP address share, whichever protocol they speak."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from importlib import import_module
from typing import Any, Protocol

from agentpool.errors import RunError
from agentpool.manifest import A2aAgentConfig, AguiAgentConfig
from agentpool.messages import ChatMessage
from agentpool.nodes.external.calls import fail_open_calls
from agentpool.nodes.node import MessageNode
from agentpool.nodes.turn import Turn


class RemoteClient(Protocol):
    """The `client` module of a protocol's package has this class, made from the agent's name and its config."""

    async def answer(self, turn: Turn) -> ChatMessage[Any]:
        """Raises `RunError` or `Suspended`."""
        ...

    async def aclose(self) -> None: ...


class RemoteAgent(MessageNode[Any, Any]):
    """It loads its protocol's SDK and connects on first use, so a remote that is down does not hold up the pool."""

    def __init__(self, name: str, config: A2aAgentConfig | AguiAgentConfig) -> None:
        super().__init__(name, description=config.description, display_name=config.display_name)
        self.kind = config.type
        self._config = config
        self._client: RemoteClient | None = None

    async def process(self, turn: Turn) -> ChatMessage[Any]:
        if turn.options.output_schema or turn.options.required_tools:
            raise RunError(f"{self.name} is a remote agent: ask it for no schema and no tool.", "invalid_input")
        if self._client is None:  # in a thread, since the SDK takes long enough to stall other runs
            module = await asyncio.to_thread(import_module, f"agentpool.nodes.external.{self.kind}.client")
            self._client = self._client or module.Client(self.name, self._config)
        assert self._client is not None
        try:
            reply = await self._client.answer(turn)
        except RunError:
            turn.transcript.finish_message(status="failed")
            fail_open_calls(turn.transcript)
            raise
        fail_open_calls(turn.transcript)
        return reply

    @asynccontextmanager
    async def lifespan(self) -> AsyncGenerator[None]:
        try:
            yield
        finally:
            client, self._client = self._client, None
            if client:
                await client.aclose()
