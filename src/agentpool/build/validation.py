"""All that would stop a pool's start and can be found without a key, the user's code or the network.

Checks on models that need the whole manifest, and no key.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import cast

from agentpool.build.agents import AgentBuilder
from agentpool.build.extensions import capability
from agentpool.build.model_checks import model_problems, provider_models
from agentpool.build.registry import build_external
from agentpool.errors import InvalidRequest, ManifestError, ManifestProblem
from agentpool.manifest import (
    AgentConfig,
    FunctionPromptConfig,
    FunctionToolConfig,
    Manifest,
    ModelConfig,
    ScriptedModelConfig,
    StaticPromptConfig,
)
from agentpool.manifest.document import Loc
from agentpool.manifest.nodes import CapabilityConfig, ListenersConfig, MiddlewareConfig
from agentpool.manifest.responses import ImportedSchemaConfig
from agentpool.manifest.tools import OpenApiConfig, is_url
from agentpool.manifest.values import Config
from agentpool.models.providers import ModelSetupError, check_provider_model
from agentpool.models.variants import ModelVariants
from agentpool.nodes.contract import NodeContract
from agentpool.store.location import database_at
from agentpool.tools.mcp import McpServers

_NOT_INSTALLED = re.compile(r"needs (the '\w+' extra|a package that is not installed)")
_IMPORT_KEYS = ("import_path", "function", "transform", "predicate", "custom")


def startup_problems(manifest: Manifest) -> list[ManifestProblem]:
    """What is missing only on this machine, such as a module or an extra, is a warning, as an unset variable is."""
    found = [*model_problems(manifest), *_storage_problems(manifest), *_missing_modules(manifest)]
    for name in manifest.agents:
        found += _agent_problems(manifest, name)
    if manifest.catalogue.tools:
        stock = AgentConfig(model=ScriptedModelConfig(), tools=manifest.catalogue.tools)
        found += _build_problems(manifest, "_catalogue", stock, ("catalogue",))
    if manifest.builder.model:
        found += _model_problems(manifest, manifest.builder.model, ("builder", "model"))
    for name, variant in manifest.model_variants.items():  # one that no agent uses fails only when it is chosen
        problems = _model_problems(manifest, variant, ("model_variants", name))
        found += [_as_warning(problem) for problem in problems if problem not in found]
    found = [_as_warning(problem) if _NOT_INSTALLED.search(problem.message) else problem for problem in found]
    return sorted(dict.fromkeys(found), key=lambda problem: (problem.file, problem.line, problem.column))


def _agent_problems(manifest: Manifest, name: str) -> Iterator[ManifestProblem]:
    agent, loc = manifest.agents[name], ("agents", name)
    if isinstance(agent, AgentConfig):
        yield from _model_problems(manifest, agent.model, (*loc, "model"))
        yield from _build_problems(manifest, name, agent, loc)
        for index, entry in enumerate(agent.capabilities):
            if not (_is_import_path(entry.type) or _has_unset_variable(entry)):
                try:
                    capability(entry, manifest.folder_of(name))
                except InvalidRequest as error:
                    yield manifest.problem((*loc, "capabilities", index), str(error).splitlines()[0])
    elif agent.type != "python" and not _has_unset_variable(agent):
        try:
            build_external(manifest, name, McpServers(manifest.folder))
        except ManifestError as error:
            yield from error.problems


def _model_problems(manifest: Manifest, config: ModelConfig, start: Loc) -> Iterator[ManifestProblem]:
    for loc, model in provider_models(config, start):
        if _has_unset_variable(model.base_url):
            model = model.model_copy(update={"base_url": "http://unset.invalid"})
        try:
            if not _has_unset_variable(model.identifier):
                check_provider_model(model)
        except ModelSetupError as error:
            yield manifest.problem(loc, str(error))


def _build_problems(
    manifest: Manifest, name: str, agent: AgentConfig, loc: tuple[str, ...]
) -> Iterator[ManifestProblem]:
    """Build the agent without the parts that cannot be built here. Every other part keeps its position."""
    functions: set[str] = set()
    for index, tool in enumerate(agent.tools):
        if isinstance(tool, FunctionToolConfig) and tool.enabled:
            if (known_as := tool.name or tool.import_path) in functions:
                message = f"the agent already has the tool '{known_as}'; drop one, or give it another `name`"
                yield manifest.problem((*loc, "tools", index), message)
            functions.add(known_as)
    imports_output = agent.output_type and isinstance(agent.output_type.response_schema, ImportedSchemaConfig)
    changes = {
        "model": ScriptedModelConfig(),
        "capabilities": (),
        "mcp_servers": (),
        "output_type": None if imports_output else agent.output_type,
    }
    agent = cast(AgentConfig, _self_contained(agent.model_copy(update=changes)))
    alone = manifest.model_copy(update={"agents": {**manifest.agents, name: agent}, "mcp_servers": ()})
    try:
        AgentBuilder(alone, name, McpServers(manifest.folder), ModelVariants({}), NodeContract(), loc).build()
    except ManifestError as error:
        yield from error.problems


def _self_contained(value: object) -> object:
    """A copy in which no prompt or tool needs the user's code, the network or an unset variable."""
    match value:
        case FunctionPromptConfig():
            return StaticPromptConfig.model_construct(content="")
        case FunctionToolConfig():
            return value.model_copy(update={"enabled": False})
        case OpenApiConfig() if is_url(value.spec) or _has_unset_variable((value.spec, value.base_url)):
            return value.model_copy(update={"enabled": False})
        case Config() if _has_unset_variable(getattr(value, "path", None)):
            return StaticPromptConfig.model_construct(content="")
        case Config():
            return value.model_copy(update={key: _self_contained(part) for key, part in value})
        case tuple():
            return tuple(map(_self_contained, cast("tuple[object, ...]", value)))
        case dict():
            return {key: _self_contained(part) for key, part in cast("dict[str, object]", value).items()}
        case _:
            return value


def _storage_problems(manifest: Manifest) -> Iterator[ManifestProblem]:
    if (url := manifest.storage.url) and not _has_unset_variable(url):
        try:
            database_at(url, manifest.folder)
        except InvalidRequest as error:
            yield manifest.problem(("storage", "url"), str(error))


def _missing_modules(manifest: Manifest) -> Iterator[ManifestProblem]:
    for loc, import_path in _import_paths(manifest, ()):
        module = re.split(r"[.:]", import_path)[0]
        folder = manifest.folder_of(str(loc[1])) if loc[0] == "agents" else manifest.folder
        if module.isidentifier() and not _is_findable(module, folder, manifest.folder):
            message = f"there is no module '{module}', so the pool cannot start; put it in {folder} or install it"
            yield _as_warning(manifest.problem(loc, message))


def _import_paths(config: Config, loc: Loc) -> Iterator[tuple[Loc, str]]:
    if not getattr(config, "enabled", True):
        return
    names_code = isinstance(config, MiddlewareConfig | ListenersConfig)
    for key, value in config:
        for place, part in _members(value, (*loc, key)):
            if isinstance(part, CapabilityConfig) and _is_import_path(part.type):
                yield place, part.type
            elif isinstance(part, Config):
                yield from _import_paths(part, place)
            elif isinstance(part, str) and (key in _IMPORT_KEYS or (names_code and key != "args")):
                yield place, part


def _members(value: object, loc: Loc) -> list[tuple[Loc, object]]:
    if isinstance(value, dict):
        return [((*loc, key), part) for key, part in cast("dict[str, object]", value).items()]
    if isinstance(value, tuple):
        return [((*loc, index), part) for index, part in enumerate(cast("tuple[object, ...]", value))]
    return [(loc, value)]


def _is_findable(module: str, *folders: Path) -> bool:
    """Finding a top-level module runs none of its code."""
    return module == "__main__" or bool(PathFinder.find_spec(module, [*map(str, folders)]) or find_spec(module))


def _is_import_path(name: str) -> bool:
    return "." in name or ":" in name


def _has_unset_variable(value: object) -> bool:
    """An unset variable stays in the text as it was written."""
    return "${" in str(value.model_dump() if isinstance(value, Config) else value)


def _as_warning(problem: ManifestProblem) -> ManifestProblem:
    return replace(problem, severity="warning")
