"""The operations of an HTTP API as tools. The converter is an extra, and is imported only when one is configured."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pydantic_ai import Tool

from agentpool.extras import install_advice
from agentpool.manifest.tools import OpenApiConfig
from agentpool.tools.functions import Confirm, ToolSetupError


def openapi_tools(config: OpenApiConfig, folder: Path, *, confirm: Confirm) -> list[Tool[Any]]:
    """Raises `ToolSetupError` if the document cannot be read or converted, or the extra is missing."""
    try:
        from agentpool.tools.openapi.conversion import convert
    except ImportError as error:
        raise ToolSetupError(f"this toolset {install_advice('openapi')}") from error
    return convert(config, folder, confirm)
