"""The routes for knowledge bases, and for what agents remember about the caller.

A caller sees the bases of the agents that they may use.
"""

from __future__ import annotations

from dataclasses import dataclass

from pydantic import Field

from agentpool.messages import Passage
from agentpool.records import Page
from agentpool.service import MAX_QUESTION_LENGTH, KnowledgeBaseState, KnowledgeFile, UserMemory
from agentpool_server.rest_api.operations import Paging, RestCall, RestQuery


class KnowledgeQuery(RestQuery):
    q: str = Field(max_length=MAX_QUESTION_LENGTH)
    """A question or keywords, as plain text."""
    limit: int = Field(default=10, ge=1, le=100)


@dataclass(frozen=True, slots=True)
class FoundPassages:
    """`caveats` says why passages may be missing, such as indexing that has not ended."""

    items: list[Passage]
    caveats: list[str]


async def list_knowledge_bases(call: RestCall, query: Paging) -> Page[KnowledgeBaseState]:
    """List the knowledge bases of the agents that you may use."""
    names = query.of(call.service.knowledge.names(call.caller))
    return Page([await call.service.knowledge.state(call.caller, name) for name in names.items], names.next)


async def get_knowledge_base(call: RestCall, name: str) -> KnowledgeBaseState:
    """Get a knowledge base, with the progress of its indexing and the files that could not be read."""
    return await call.service.knowledge.state(call.caller, name)


async def list_knowledge_files(call: RestCall, name: str, query: Paging) -> Page[KnowledgeFile]:
    """List the documents of a knowledge base."""
    return await call.service.knowledge.files(call.caller, name, after=query.after, limit=query.limit)


async def search_knowledge_base(call: RestCall, name: str, query: KnowledgeQuery) -> FoundPassages:
    """Search a knowledge base. The best passage comes first."""
    return FoundPassages(*await call.service.knowledge.search(call.caller, name, query.q, query.limit))


async def list_memories(call: RestCall, query: Paging) -> Page[UserMemory]:
    """List what agents remember about you, the newest first."""
    return await call.service.memories.recent(call.caller, after=query.after, limit=query.limit)


async def delete_memory(call: RestCall, memory_id: str) -> None:
    """Delete one of your memories."""
    await call.service.memories.delete(call.caller, memory_id)
