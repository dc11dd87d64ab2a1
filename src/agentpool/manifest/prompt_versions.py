"""Named versions of an agent's prompt, and the `prompts.json` that adds to those in YAML."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, cast

from pydantic import Field, PositiveInt

from agentpool.errors import ManifestError, Problem
from agentpool.manifest.document import MAX_DEPTH
from agentpool.manifest.encoding import read_written
from agentpool.manifest.models import Thinking
from agentpool.manifest.prompts import PromptConfig
from agentpool.manifest.tree import Item, Place
from agentpool.manifest.values import Config, suggest

PROMPTS_FILE = "prompts.json"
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


def read_prompts_file(path: Path) -> Any:
    """Its JSON, or `{}` if there is no such file. Raises `ManifestError`."""
    if not path.is_file():
        return {}
    try:
        text = read_written(path)
        prompts = json.loads(text, object_pairs_hook=lambda pairs: _without_repeats(pairs, text))
        json.dumps(prompts, ensure_ascii=False).encode()  # an escape may name half a character
        return prompts
    except json.JSONDecodeError as error:
        problem = Place(str(path), error.lineno, error.colno).problem(f"this is not JSON: {error.msg}")
    except (OSError, ValueError, RecursionError):
        problem = Place(str(path)).problem("cannot read this file; it must be readable JSON, in UTF-8")
    raise ManifestError([problem])


def _without_repeats(pairs: list[tuple[str, Any]], text: str) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries:
            position = max(0, text.rfind(json.dumps(key, ensure_ascii=False)))
            raise json.JSONDecodeError(f"'{key}' is set twice; keep one of them", text, position)
        entries[key] = value
    return entries


def versions_in(prompts: Any, path: Path) -> Item:
    """What the JSON of a prompts file holds under `prompt_versions`."""
    versions = cast("dict[str, Any]", prompts).get(VERSIONS_KEY) if isinstance(prompts, dict) else None
    return _item(versions, Place(str(path)))


def with_versions(agent: Item, added: Item, problems: list[Problem]) -> Item:
    """An agent's entry with a prompts file's versions too. The file's `default` and `split` win."""
    own = agent.get(VERSIONS_KEY)
    if added.value is None or not agent.is_map or not (own.is_map or own.value is None):
        return agent
    if added.is_map:
        earlier, later = own.get("versions"), added.get("versions")
        for name in earlier.entries.keys() & later.entries.keys():
            problems.append(earlier.get(name).start.problem(f"{added.place.file} has a version '{name}' too; keep one"))
        if earlier.is_map and later.is_map:
            added = added.with_entries({"versions": earlier.with_entries(later.entries)})
        added = added.holding(own.entries | added.entries)
    return agent.with_entries({VERSIONS_KEY: added})


def with_shared_versions(document: Item, folder: Path, problems: list[Problem]) -> Item:
    """The document with the versions of the prompts file in its folder, which lists them by agent."""
    path, agents = folder / PROMPTS_FILE, document.get("agents")
    try:
        added = versions_in(read_prompts_file(path), path)
    except ManifestError as error:
        problems += error.problems
        return document
    if not (added.is_map or added.value is None):
        problems.append(added.place.problem(f"{VERSIONS_KEY} must map agents' names to their versions"))
    for name, versions in added.entries.items():
        if name in agents.entries:
            agents = agents.with_entries({name: with_versions(agents.get(name), versions, problems)})
            document = document.with_entries({"agents": agents})
        else:  # it may be an agent of another manifest in this folder
            problems.append(versions.place.problem(f"no agent is named '{name}', so its versions go unused", "warning"))
    return document


def check_versions(document: Item) -> Iterator[Problem]:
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


def _item(value: Any, place: Place, depth: int = 0) -> Item:
    """The file's texts are used as they are, so nothing in them is a variable."""
    item = Item(value, place)
    if depth > MAX_DEPTH:
        raise ManifestError([place.problem("this is nested too deeply")])
    if isinstance(value, dict):
        return item.holding({k: _item(v, place, depth + 1) for k, v in cast("dict[str, Any]", value).items()})
    if isinstance(value, list):
        return item.holding([_item(element, place, depth + 1) for element in cast("list[Any]", value)])
    return item.holding(value.replace("${", "$${")) if isinstance(value, str) else item
