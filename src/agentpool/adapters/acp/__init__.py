"""Programs and servers that speak the Agent Client Protocol, as nodes. The ACP SDK is imported on first use."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any

from agentpool.adapters.acp.orphans import close_orphans
from agentpool.adapters.acp.settings import AcpLaunchSettings
from agentpool.adapters.turns import unrepeatable
from agentpool.manifest import AcpAgentConfig, Manifest
from agentpool.messages import ChatMessage
from agentpool.nodes.node import AnyNode, MessageNode, Turn
from agentpool.tools.mcp import McpServers

if TYPE_CHECKING:
    from agentpool.adapters.acp.client import AcpClient


def build(manifest: Manifest, name: str, mcp_servers: McpServers) -> AnyNode:
    return AcpAgent(name, manifest.agent(name, AcpAgentConfig), manifest)


class AcpAgent(MessageNode[Any, str]):
    kind = "acp"

    def __init__(self, name: str, config: AcpAgentConfig, manifest: Manifest) -> None:
        setup = AcpLaunchSettings(manifest, name, config)
        super().__init__(setup.name, description=setup.config.description, display_name=setup.config.display_name)
        self._setup = setup
        self._client: AcpClient | None = None

    async def process(self, turn: Turn) -> ChatMessage[str]:
        if self._client is None:  # in a thread, since the SDK's models take long enough to stall other runs
            module = await asyncio.to_thread(import_module, f"{__name__}.client")
            self._client = self._client or module.AcpClient(self._setup, turn.run.host)
        assert self._client is not None
        async with unrepeatable(turn):
            return await self._client.answer(turn)

    @asynccontextmanager
    async def lifespan(self) -> AsyncGenerator[None]:
        self._setup.warn_of_withheld_servers()
        await close_orphans(self.host_context, self.name)
        try:
            yield
        finally:
            if self._client:
                await self._client.aclose()
