"""Searching the web. It is a tool of ours and not a provider's, so it works with any model and under every rule."""

from __future__ import annotations

import asyncio
import math
from typing import Annotated, Any

from pydantic import Field
from pydantic_ai import Tool
from pydantic_ai.exceptions import ToolFailed

from agentpool.extras import install_advice
from agentpool.manifest.builtins import SearchConfig
from agentpool.tools import ToolSetupError


def search_tool(config: SearchConfig) -> Tool[Any]:
    """Raises `ToolSetupError` if the extra is missing."""
    try:
        # `DDGS`, which pydantic-ai's tool uses, tells many engines the query and reports a refusal as no results.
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
