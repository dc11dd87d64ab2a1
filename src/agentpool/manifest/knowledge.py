"""Config models for knowledge bases and their embedders."""

from __future__ import annotations

import os
import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated

from pydantic import ByteSize, Field

from agentpool.manifest.values import (
    Config,
    Size,
    Text,
    Timeout,
    Url,
    must_match,
    resolved_by,
    suggest,
    validated_by,
)
from agentpool.search_terms import languages

LOCAL_EMBEDDER = "local"


def _resolve_path(path: str, folder: Path) -> str:
    resolved = os.path.normpath(Path(folder, os.path.expanduser(path)))  # noqa: PTH111 (`Path`'s may raise)
    if not os.path.exists(resolved):  # noqa: PTH110
        raise ValueError(f"there is no folder or file {resolved}; paths start at the manifest's folder")
    return resolved


def _check_language(language: str) -> None:
    if language not in languages():
        raise ValueError(f"there is no stemmer for '{language}'; {suggest(language, languages())}")


def _check_identifier(text: str) -> None:
    if text != LOCAL_EMBEDDER and not re.fullmatch(r"[^:]+:.+", text):
        raise ValueError(f"'{text}' is neither local nor provider:model, such as openai:text-embedding-3-small")


KnowledgeBaseName = Annotated[
    str,
    must_match(
        r"\w[\w.-]{0,63}", "'{}' cannot name a knowledge base; use up to 64 letters, digits, '_', '.' and '-'", re.ASCII
    ),
]


class EmbedderConfig(Config):
    """A model that turns text into vectors."""

    identifier: Annotated[str, validated_by(_check_identifier)] = Field(
        description="provider:model; local, for a small English model in this process; or local:MODEL of FastEmbed."
    )
    base_url: Url | None = Field(default=None, description="Where the API is, if not at the provider.")
    api_key: str | None = Field(
        default=None, repr=False, description="Default: the provider's own variable, but none for another server."
    )
    price: Decimal | None = Field(
        default=None, ge=0, description="US dollars for a million tokens. Default: the provider's list price, if known."
    )


class KnowledgeBaseConfig(Config):
    """Documents that agents can search: Markdown, text, HTML, PDF and DOCX."""

    paths: tuple[Annotated[Text, resolved_by(_resolve_path)], ...] = Field(
        min_length=1, description="Folders, with their subfolders, or single files."
    )
    description: str | None = Field(default=None, description="What the documents are about. The model is told this.")
    language: Annotated[str, validated_by(_check_language)] = Field(
        default="english", description="The language whose word endings are ignored, such as german."
    )
    embedder: EmbedderConfig | None = Field(default=None, description="Adds search by meaning to search by words.")
    max_file_size: Size = Field(default=ByteSize(50_000_000), description="A larger file is reported, and not read.")
    scan_interval: Timeout = Field(default=2, description="The least pause between two looks for changed files.")
