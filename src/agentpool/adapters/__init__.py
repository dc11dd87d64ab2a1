"""Nodes for agents that were built elsewhere.

This module has the nodes for agents in other processes: ACP programs, and A2A and AG-UI servers. The `python` package
has those for the user's own Python objects.
"""

from __future__ import annotations

import asyncio
from abc import abstractmethod
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from typing import Any, Protocol

from agentpool.adapters.acp import fail_orphaned_runs
from agentpool.adapters.acp.settings import AcpLaunchSettings
from agentpool.adapters.turns import fail_open_calls
from agentpool.errors import RunError
from agentpool.manifest import A2aAgentConfig, AcpAgentConfig, AguiAgentConfig, Manifest
from agentpool.messages import ChatMessage
from agentpool.nodes.node import MessageNode, Turn


class ProtocolClient(Protocol):
    """The part of an `ExternalAgent` that needs its protocol's SDK."""

    async def respond(self, turn: Turn) -> ChatMessage[Any]:
        """Run one turn. Raises `RunError` or `Suspended`."""
        ...

    async def aclose(self) -> None: ...


class ExternalAgent(MessageNode[Any, Any]):
    """An agent in another process. It connects on first use, so an agent that is down does not hold up the pool."""

    _text_only_problem = "is a remote agent: ask it for no schema and no tool."

    def __init__(self, name: str, config: A2aAgentConfig | AcpAgentConfig | AguiAgentConfig) -> None:
        super().__init__(name, description=config.description, display_name=config.display_name)
        self.kind = config.type
        self._client: ProtocolClient | None = None

    @abstractmethod
    def _create_client(self, turn: Turn) -> ProtocolClient:
        """Import the SDK and create the client. Runs in a thread, since the import would stall other runs."""

    async def process(self, turn: Turn) -> ChatMessage[Any]:
        if turn.options.output_schema or turn.options.required_tools:
            raise RunError(f"{self.name} {self._text_only_problem}", "invalid_input")
        if self._client is None:
            created = await asyncio.to_thread(self._create_client, turn)
            self._client = self._client or created  # a concurrent turn may have been first
        try:
            reply = await self._client.respond(turn)
        except RunError as error:
            turn.transcript.finish_message(status="failed")
            reason = f"The turn failed before this call gave a result: {error}"
            fail_open_calls(turn.transcript, turn.run.host.redact(reason))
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


class RemoteAgent(ExternalAgent):
    """An agent behind an HTTP address that speaks A2A or AG-UI."""

    def __init__(self, name: str, config: A2aAgentConfig | AguiAgentConfig) -> None:
        super().__init__(name, config)
        self._config = config

    def _create_client(self, turn: Turn) -> ProtocolClient:
        if isinstance(self._config, A2aAgentConfig):
            from agentpool.adapters.a2a import A2aClient

            return A2aClient(self.name, self._config)
        from agentpool.adapters.agui import AguiClient

        return AguiClient(self.name, self._config)


class AcpAgent(ExternalAgent):
    """A program or a server that speaks the Agent Client Protocol."""

    _text_only_problem = "answers in text only: ask for no schema and no tool."

    def __init__(self, name: str, config: AcpAgentConfig, manifest: Manifest) -> None:
        super().__init__(name, config)
        self._settings = AcpLaunchSettings(manifest, name, config)

    def _create_client(self, turn: Turn) -> ProtocolClient:
        from agentpool.adapters.acp.client import AcpClient

        return AcpClient(self._settings, turn.run.host)

    @asynccontextmanager
    async def lifespan(self) -> AsyncGenerator[None]:
        self._settings.warn_of_withheld_servers()
        await fail_orphaned_runs(self.host_context, self.name)
        async with super().lifespan():
            yield
