"""Named versions of an agent's prompt."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Annotated

from pydantic import Field, PositiveInt

from agentpool.errors import ManifestProblem
from agentpool.manifest.models import Thinking
from agentpool.manifest.prompts import PromptConfig
from agentpool.manifest.tree import DocumentItem
from agentpool.manifest.values import Config, suggest

VERSIONS_KEY = "prompt_versions"
BASE = "base"
"""The version that is the agent's own `system_prompt`."""

VERSION_NAME = re.compile(r"\w[\w.-]{0,63}", re.ASCII)
NAME_ADVICE = "use up to 64 letters, digits, '_', '.' and '-'"


class VersionSettingsConfig(Config):
    """Settings that take the place of the model's own."""

    temperature: float | None = Field(default=None, ge=0, description="Randomness of sampling.")
    max_tokens: PositiveInt | None = Field(default=None, description="The most tokens in one response.")
    top_p: float | None = Field(default=None, ge=0, le=1, description="Sample from this share of the probability.")
    top_k: PositiveInt | None = Field(default=None, description="Sample from this many tokens.")
    seed: int | None = Field(default=None, description="Seed for sampling.")
    presence_penalty: float | None = Field(default=None, description="Penalty for a token that has appeared.")
    frequency_penalty: float | None = Field(default=None, description="Penalty for each appearance of a token.")
    thinking: Thinking | None = Field(default=None, description="Whether, or how hard, the model reasons.")


class PromptVersionConfig(Config):
    """One version. What it leaves out is the agent's own."""

    system_prompt: tuple[PromptConfig, ...] = Field(default=(), description="Text, or a list of parts.")
    model: str | None = Field(default=None, description="A name in model_variants.")
    settings: VersionSettingsConfig = Field(default_factory=VersionSettingsConfig, description="For the model.")
    description: str | None = Field(default=None, description="What is different about it.")


class PromptVersionsConfig(Config):
    """Versions besides `base`, which is the agent's own prompt, and which of them is used."""

    versions: dict[str, PromptVersionConfig] = Field(default={}, description="Versions by name.")
    default: str = Field(default=BASE, description="The version in use, unless there is a split.")
    split: dict[str, Annotated[float, Field(ge=0, le=1e9)]] = Field(
        default={}, description="Weights by version. Each session draws one version, and keeps it."
    )


def check_versions(document: DocumentItem) -> Iterator[ManifestProblem]:
    variants = document.get("model_variants").entries
    for agent in document.get("agents").children():
        config = agent.get(VERSIONS_KEY)
        versions, split = config.get("versions").entries, config.get("split")
        for name, version in versions.items():
            if name == BASE:
                yield version.start.problem(f"'{BASE}' names the agent's own system_prompt; choose another name")
            elif not VERSION_NAME.fullmatch(name):
                yield version.start.problem(f"'{name}' cannot name a version; {NAME_ADVICE}")
            if (model := version.get("model")).text is not None and model.text not in variants and not model.unexpanded:
                yield model.place.problem(f"no model variant is named '{model.text}'; {suggest(model.text, variants)}")
        names = [BASE, *versions]
        chosen = {name: weight.start for name, weight in split.entries.items()}
        if (default := config.get("default")).text is not None and not default.unexpanded:
            chosen[default.text] = default.place
        for name, place in chosen.items():
            if name not in names:
                yield place.problem(f"no version is named '{name}'; {suggest(name, names)}")
        if split.entries and all(weight.value in (0, "0") for weight in split.children()):
            yield split.start.problem("every weight is 0; raise one, or remove the split")
