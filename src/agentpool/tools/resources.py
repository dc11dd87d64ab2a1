"""Read-only content that an agent's MCP servers and skills hold, apart from their tools."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from agentpool.errors import AgentPoolError, NotFound, Unavailable
from agentpool.messages import File

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Resource:
    uri: str
    name: str
    description: str | None = None
    media_type: str | None = None


class ResourceSource(Protocol):
    async def list_resources(self) -> Sequence[Resource]:
        """Raises `Unavailable` if the source cannot be asked."""
        ...

    async def read_resource(self, uri: str) -> Sequence[str | File]:
        """Raises `NotFound` if the source has no such resource, and another `AgentPoolError` if it cannot give it."""
        ...


@dataclass(frozen=True, slots=True)
class CombinedResources:
    """Several sources as one. One that is down does not take the others with it."""

    sources: Sequence[ResourceSource] = ()

    async def list_resources(self) -> Sequence[Resource]:
        found: list[Resource] = []
        failure = None
        for source in self.sources:
            try:
                found += await source.list_resources()
            except Unavailable as error:
                logger.warning("Some resources are missing from the list: %s", error)
                failure = error
        if failure and not found:
            raise failure
        return found

    async def read_resource(self, uri: str) -> Sequence[str | File]:
        failure: AgentPoolError = NotFound(f"There is no resource {uri!r}.")
        for source in self.sources:
            try:
                return await source.read_resource(uri)
            except NotFound:
                continue
            except Unavailable as error:
                failure = error
        raise failure
