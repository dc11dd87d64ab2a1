"""A native agent's prompt versions as candidates, and the best candidate as a new version."""

from __future__ import annotations

import copy
import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, cast

from pydantic import ValidationError

from agentpool.agents.agent import Agent
from agentpool.errors import Conflict, InvalidRequest, RunError
from agentpool.evals.optimization import Candidate, GridSearch, Optimization
from agentpool.manifest import AgentConfig
from agentpool.manifest.prompts import (
    NAME_ADVICE,
    PROMPTS_FILE,
    VERSION_NAME,
    VERSIONS_KEY,
    VersionSettingsConfig,
    read_prompts_file,
)
from agentpool.nodes.node import AnyNode
from agentpool.nodes.prompt_versions import PromptVersion, PromptVersions

TRIAL = "trial"


def at_version(node: AnyNode, name: str | None = None) -> AnyNode:
    """The node with no split, so that every case gets this version or else the default. Raises `InvalidRequest`."""
    versions = node.prompt_versions
    if name is not None:
        _check(name, "prompt version", [*versions.by_name] if versions else [])
    if not versions or not (name or versions.split):
        return node
    return _with(node, replace(versions, default=name or versions.default, split={}))


class PromptTuning:
    """A candidate has a `prompt`, and may have a `model` and any of a version's settings."""

    def __init__(self, node: AnyNode) -> None:
        """Raises `InvalidRequest` unless the node is a native agent of its pool's manifest."""
        self._host = node.host_context
        manifest = self._host.manifest
        if not (isinstance(manifest.agents.get(node.name), AgentConfig) and node.prompt_versions):
            raise InvalidRequest(f"{node.name} has no prompt versions. Name an agent with a model and a system_prompt.")
        self.agent = cast(Agent[Any], node)
        self.versions = node.prompt_versions
        self.start = self.candidate(self.versions.default)
        self.file = manifest.folder_of(node.name) / PROMPTS_FILE

    def candidate(self, name: str) -> Candidate:
        _check(name, "prompt version", [*self.versions.by_name])
        version = self.versions.by_name[name]
        model = {"model": version.model} if version.model else {}
        return {"prompt": version.prompt or self.agent.system_prompt, **model, **version.settings}

    def build(self, candidate: Candidate) -> AnyNode:
        version = PromptVersion(candidate["prompt"], candidate.get("model"), _settings_of(candidate))
        return _with(self.agent, PromptVersions({TRIAL: version}, TRIAL))

    def grid(self, versions: Sequence[str], models: Sequence[str], settings: Mapping[str, Sequence[Any]]) -> GridSearch:
        """Over these versions or else all, and these models and settings. Raises `InvalidRequest`."""
        for model in models:
            _check(model, "model variant", self._host.models.names)
        space = {name: [_setting(name, value) for value in values] for name, values in settings.items()}
        starts = [self.candidate(name) for name in versions or self.versions.by_name]
        return GridSearch({"model": models, **space} if models else space, starts)

    def check_name(self, name: str | None) -> None:
        if name is not None and not VERSION_NAME.fullmatch(name):
            raise InvalidRequest(f"{name!r} cannot name a version: {NAME_ADVICE}.")
        if name in self.versions.by_name:
            raise InvalidRequest(f"{self.agent.name} already has a version {name!r}. Choose another name.")

    def save(self, result: Optimization, name: str | None = None, *, promote: bool = False) -> str:
        """Add the best candidate to the prompts file, unless it is a version already, and give its name.

        Raises:
            Conflict: The name was taken in the meantime, or another process is writing the file.
            RunError: The file cannot be written.
        """
        self.check_name(name)
        existing = next((known for known in self.versions.by_name if self.candidate(known) == result.best), None)
        if existing and not (promote or name):
            return existing
        path = self.file.resolve()
        draft = path.with_name(f"{path.name}.new")  # also the lock, since it is created only if it is not there
        try:
            draft.touch(exist_ok=False)
            try:
                prompts = read_prompts_file(path).plain()
                config = self._section(prompts)
                name = existing if existing and not name else self._add(config, result, name)
                config.update({"default": name, "split": {}} if promote else {})
                _replace(path, draft, json.dumps(prompts, ensure_ascii=False, indent=2) + "\n")
            except BaseException:
                draft.unlink()
                raise
        except FileExistsError:
            raise Conflict(f"Another process is writing {path}. If none is, delete {draft.name}.") from None
        except OSError as error:
            raise RunError(f"Cannot write {path}: {error.strerror}.") from error
        return name

    def _section(self, prompts: Any) -> dict[str, Any]:
        """The part of the file that is this agent's. One beside the manifest lists versions by agent."""
        if not isinstance(prompts, dict):
            raise Conflict(f"{self.file} holds something other than prompts. Move it away.")
        config = _part(cast("dict[str, Any]", prompts), VERSIONS_KEY)
        return config if self.agent.name in self._host.manifest.homes else _part(config, self.agent.name)

    def _add(self, config: dict[str, Any], result: Optimization, name: str | None) -> str:
        stored, best = _part(config, "versions"), result.best
        taken = {*self.versions.by_name, *stored}
        if (name := name or next(f"v{n}" for n in count(len(taken) + 1) if f"v{n}" not in taken)) in taken:
            raise Conflict(f"{self.file} already has a version {name!r}.")
        scores = f"{result.before.score:.3f} to {result.after.score:.3f} on {len(result.after.cases)} test cases"
        version = {
            "description": f"Optimised from {self.versions.default}: {scores}.",
            # A version without a prompt follows the agent's own, with its files and variables.
            "system_prompt": None if best["prompt"] == self.agent.system_prompt else best["prompt"],
            "model": best.get("model"),
            "settings": _settings_of(best),
        }
        if (prompt := version["system_prompt"]) and self._host.redact(str(prompt)) != prompt:
            raise Conflict(f"The new prompt holds one of the manifest's secrets, so it is not written to {self.file}.")
        stored[name] = {key: value for key, value in version.items() if value}
        return name


def _with(node: AnyNode, versions: PromptVersions) -> AnyNode:
    """A twin that shares all else, such as the node's tools and connections to its model."""
    twin = copy.copy(node)
    twin.prompt_versions = versions
    return twin


def _check(name: str, kind: str, names: Sequence[str]) -> None:
    if name not in names:
        raise InvalidRequest(f"There is no {kind} {name!r}. Available: {', '.join(names) or 'none'}.")


def _setting(name: str, value: Any) -> Any:
    _check(name, "setting", [*VersionSettingsConfig.model_fields])
    try:
        return getattr(VersionSettingsConfig.model_validate({name: value}), name)
    except ValidationError as error:
        raise InvalidRequest(f"{name} cannot be {value!r}: {error.errors()[0]['msg']}.") from None


def _settings_of(candidate: Candidate) -> dict[str, Any]:
    return {key: value for key, value in candidate.items() if key not in ("prompt", "model") and value is not None}


def _part(parent: dict[str, Any], key: str) -> dict[str, Any]:
    parent[key] = parent.get(key) or {}
    return parent[key]


def _replace(path: Path, draft: Path, text: str) -> None:
    """In one step, so that neither a crash nor a watching daemon meets half a file."""
    draft.write_text(text, encoding="utf-8", errors="backslashreplace")
    if path.exists():
        shutil.copymode(path, draft)
    draft.replace(path)
