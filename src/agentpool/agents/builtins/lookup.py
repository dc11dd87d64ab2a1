"""The tools with which a model looks things up: skills, resources, the web and knowledge bases."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field
from pydantic_ai import BinaryContent, RunContext, Tool, ToolDefinition
from pydantic_ai.exceptions import ToolFailed

from agentpool.agents.tool_executor import ToolExecutor
from agentpool.environment.files import MAX_SIZE
from agentpool.errors import InvalidRequest
from agentpool.extras import install_advice
from agentpool.manifest.knowledge import KnowledgeBaseConfig
from agentpool.manifest.tools import KnowledgeToolConfig, SearchConfig
from agentpool.nodes.contexts import AgentContext
from agentpool.requests import Caller
from agentpool.tools.functions import ToolSetupError
from agentpool.tools.policy import ToolRule, meets_level
from agentpool.tools.resources import SKILL_FILE, SkillSource

_MAX_TEXT_LENGTH = 100_000
_READ_METADATA = {"idempotent": True, "kind": "read"}

_BASES = "knowledge_bases"


def skill_tool(skills: SkillSource) -> Tool[Any]:
    async def skill(name: str, file: str | None = None) -> str:
        """Load a skill's instructions. Do so before you start on a task that one of the skills is for.

        Args:
            name: The skill.
            file: One of the files that the skill lists, to read that instead.
        """
        found = await skills.get(name)
        if file:
            return _truncated(await asyncio.to_thread(found.read, file))
        others = ", ".join(other for other in await asyncio.to_thread(found.files) if other != SKILL_FILE)
        instructions = _truncated(found.instructions)
        return f"{instructions}\n\nThe skill's files, in {found.folder.root}: {others}" if others else instructions

    async def describe(ctx: RunContext[AgentContext], tool: ToolDefinition) -> ToolDefinition | None:
        loaded, problems = await skills.scan()
        lines = [f"- {found.name}: {found.description}" for found in loaded.values()]
        if problems:
            lines.append(f"These cannot be loaded; tell the user if the task needs one: {', '.join(problems)}")
        return replace(tool, description="\n".join([f"{tool.description} Available:", *lines])) if lines else None

    return Tool(skill, prepare=describe, metadata=_READ_METADATA)


def resource_tools() -> list[Tool[Any]]:
    async def list_resources(ctx: RunContext[AgentContext]) -> str:
        """List the documents and data that you can read with read_resource."""
        lines = [f"{item.uri}: {item.description or item.name}" for item in await ctx.deps.resources.list_resources()]
        return _truncated("\n".join(lines)) or "There are none."

    async def read_resource(ctx: RunContext[AgentContext], uri: str) -> str | list[str | BinaryContent]:
        """Read a resource.

        Args:
            uri: Its address, as list_resources gives it.
        """
        parts = await ctx.deps.resources.read_resource(uri)
        text = _truncated("\n\n".join(part for part in parts if isinstance(part, str)))
        files = [BinaryContent(p.data or b"", media_type=p.media_type) for p in parts if not isinstance(p, str)]
        for file in files:
            if not file.is_image or len(file.data) > MAX_SIZE:
                raise InvalidRequest(
                    f"{uri} holds {len(file.data):,} bytes of {file.media_type}, which cannot be shown."
                )
        return [text or uri, *files] if files else text

    return [Tool(list_resources, metadata=_READ_METADATA), Tool(read_resource, metadata=_READ_METADATA)]


def web_search_tool(config: SearchConfig) -> Tool[Any]:
    """The tool `websearch`. Raises `ToolSetupError` if the extra is missing.

    It is an ordinary tool and not a provider's, so that it works with any model and follows the tool policy.
    """
    try:
        # `DDGS`, which pydantic-ai's tool uses, sends the query to many engines and reports a refusal as no results.
        from ddgs.engines.duckduckgo import Duckduckgo
        from ddgs.exceptions import DDGSException
    except ImportError as error:
        raise ToolSetupError(f"this toolset {install_advice('search')}") from error

    async def websearch(query: Annotated[str, Field(min_length=1)]) -> str:
        """Search the web. Each result is a page's title, its address and an excerpt.

        Args:
            query: What you would type into a search engine.
        """
        try:
            pages = await asyncio.to_thread(lambda: Duckduckgo(timeout=math.ceil(config.timeout)).search(query))
        except DDGSException as error:
            raise ToolFailed(f"DuckDuckGo could not be reached: {error}") from error
        if pages is None:
            raise ToolFailed("DuckDuckGo refused the search, as it does after many in a row. Try again later.")
        results = [f"{page.title}\n{page.href}\n{page.body}" for page in pages if page.href]
        return "\n\n".join(results[: config.max_results]) or "Nothing was found."

    return Tool(websearch, metadata={"idempotent": True, "kind": "fetch", "category": "external"})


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


def _truncated(text: str) -> str:
    if len(text) <= _MAX_TEXT_LENGTH:
        return text
    return f"{text[:_MAX_TEXT_LENGTH]}\n[{len(text) - _MAX_TEXT_LENGTH:,} more characters are left out]"
