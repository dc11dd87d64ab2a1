"""`KnowledgeService`: the knowledge bases as a caller sees them, which is through the agents that search them."""

from __future__ import annotations

from agentpool.agents.agent import Agent
from agentpool.agents.builtins.lookup import searchable_bases
from agentpool.errors import NotFound
from agentpool.knowledge.bases import KnowledgeBases, KnowledgeBaseState, SearchResults
from agentpool.nodes.node import HostLookup, with_parts
from agentpool.records import Page
from agentpool.requests import Caller
from agentpool.store.knowledge import KnowledgeFile


class KnowledgeService:
    def __init__(self, host: HostLookup) -> None:
        self._host = host

    def names(self, caller: Caller) -> list[str]:
        """The bases of the agents that the caller may use, including the members of teams."""
        nodes = with_parts(self._host().nodes_for(caller).values())
        return sorted(searchable_bases((tool for n in nodes if isinstance(n, Agent) for tool in n.tools), caller))

    async def state(self, caller: Caller, name: str) -> KnowledgeBaseState:
        return await self._checked(caller, name).state(name)

    async def files(self, caller: Caller, name: str, *, after: str | None, limit: int) -> Page[KnowledgeFile]:
        return await self._checked(caller, name).files(name, after=after, limit=limit)

    async def search(self, caller: Caller, name: str, question: str, limit: int) -> SearchResults:
        bases = self._checked(caller, name)
        with bases.meter(self._host().reservations, caller).charging():
            return await bases.search([name], question, limit)

    def _checked(self, caller: Caller, name: str) -> KnowledgeBases:
        if name not in (names := self.names(caller)):
            raise NotFound(f"There is no knowledge base {name!r}. Available: {', '.join(names) or 'none'}.")
        return self._host().knowledge
