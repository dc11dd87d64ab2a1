"""The routes for what agents remember about the caller."""

from __future__ import annotations

from agentpool.records import Page
from agentpool.service import UserMemory
from agentpool_server.rest_api.operations import Paging, RestCall


async def list_memories(call: RestCall, query: Paging) -> Page[UserMemory]:
    """List what agents remember about you, the newest first."""
    return await call.service.memories.recent(call.caller, after=query.after, limit=query.limit)


async def delete_memory(call: RestCall, memory_id: str) -> None:
    """Delete one of your memories."""
    await call.service.memories.delete(call.caller, memory_id)
