"""Agents that were built elsewhere, as nodes. Each protocol's SDK is imported only when such an agent is used."""

from agentpool.adapters.acp import AcpAgent
from agentpool.adapters.remote import RemoteAgent

__all__ = ["AcpAgent", "RemoteAgent"]
