"""The tool with which a model searches knowledge bases."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import Field
from pydantic_ai import RunContext, Tool

from agentpool.agents.tool_executor import ToolExecutor
from agentpool.manifest.knowledge import KnowledgeBaseConfig
from agentpool.manifest.tools import KnowledgeToolConfig
from agentpool.requests import Caller
from agentpool.tools.policy import ToolRule, meets_level

_BASES = "knowledge_bases"


def knowledge_tool(config: KnowledgeToolConfig, bases: Mapping[str, KnowledgeBaseConfig]) -> Tool[Any]:
    async def search_knowledge(ctx: RunContext[ToolExecutor], query: Annotated[str, Field(min_length=1)]) -> str:
        """Search the documents below. Answer from the passages that come back, and cite their files and pages.

        Args:
            query: A question or keywords, in the language of the documents.
        """
        passages, caveats = await ctx.deps.turn.run.host.knowledge.search(config.bases, query, config.max_results)
        ctx.deps.add_result_details(sources=tuple(passages))
        found = [f"From {passage.citation}:\n\n{passage.text}" for passage in passages] or ["Nothing was found."]
        return "\n\n".join([*found, *(f"Passages may be missing: {caveat}" for caveat in caveats)])

    tool = Tool(search_knowledge, metadata={"idempotent": True, "kind": "search", _BASES: config.bases})
    listed = (f"- {base.description or name}" for name, base in bases.items() if name in config.bases)
    tool.description = "\n".join([tool.description or "", *listed])
    return tool


def searchable_bases(tools: Iterable[Tool[Any]], caller: Caller) -> set[str]:
    """The bases that these tools search, if the caller has the permission level for them."""
    searching = (tool for tool in tools if _BASES in (tool.metadata or {}))
    allowed = (tool for tool in searching if meets_level(caller, ToolRule.of(tool.tool_def).level))
    return {name for tool in allowed for name in (tool.metadata or {})[_BASES]}
