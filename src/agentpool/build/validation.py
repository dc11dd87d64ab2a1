"""Finds the mistakes that would stop a pool from starting, without API keys, the user's code or the network."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import cast

from agentpool.budgets import PeriodBudget
from agentpool.build.agents import AgentBuilder
from agentpool.build.extensions import build_capability, is_import_path
from agentpool.build.registry import build_adapter
from agentpool.environment.sandbox import sandbox_problem
from agentpool.errors import InvalidRequest, ManifestError, ManifestProblem
from agentpool.knowledge.embedders import build_embedder, has_known_cost
from agentpool.manifest import (
    AcpAgentConfig,
    AgentConfig,
    CompoundCondition,
    CostCondition,
    FallbackModelConfig,
    FunctionPromptConfig,
    FunctionToolConfig,
    Manifest,
    ModelConfig,
    ProviderModelConfig,
    ScriptedModelConfig,
    StaticPromptConfig,
    SubagentToolConfig,
)
from agentpool.manifest.approvals import unknown_arguments
from agentpool.manifest.document import Loc
from agentpool.manifest.imports import import_mistake, parameter_names
from agentpool.manifest.nodes import CapabilityConfig, ListenersConfig, MiddlewareConfig
from agentpool.manifest.responses import ImportedSchemaConfig
from agentpool.manifest.tools import OpenApiConfig, SandboxConfig, ShellConfig, is_url
from agentpool.manifest.values import Config
from agentpool.models.prices import RequestSize
from agentpool.models.providers import ModelEnvironmentError, ModelSetupError, check_provider_model, pricing_of
from agentpool.models.variants import ModelVariants
from agentpool.nodes.settings import NodeContract
from agentpool.store.location import database_at
from agentpool.tools.mcp import McpServers

_NOT_INSTALLED = re.compile(r"needs (the '\w+' extra|a package that is not installed)")
_IMPORT_KEYS = ("import_path", "function", "transform", "predicate", "custom")
_SUPPORTED_EVERYWHERE = {"temperature", "max_tokens", "top_p"}
_FEW_REQUESTS = 10


def startup_problems(manifest: Manifest) -> list[ManifestProblem]:
    """All problems, by position. Something that only this machine lacks, such as a module or extra, is a warning."""
    found = [*model_problems(manifest), *_storage_problems(manifest), *_import_problems(manifest)]
    found += [*_embedder_problems(manifest), *budget_warnings(manifest)]
    for name in manifest.agents:
        found += _agent_problems(manifest, name)
    if manifest.catalogue.tools:
        holder = AgentConfig(model=ScriptedModelConfig(), tools=manifest.catalogue.tools)
        found += _build_problems(manifest, "_catalogue", holder, ("catalogue",))
    if manifest.builder.model:
        found += _provider_problems(manifest, manifest.builder.model, ("builder", "model"))
    for name, variant in manifest.model_variants.items():  # an unused variant fails only when it is chosen
        problems = _provider_problems(manifest, variant, ("model_variants", name))
        found += [_as_warning(problem) for problem in problems if problem not in found]
    found = [_as_warning(problem) if _NOT_INSTALLED.search(problem.message) else problem for problem in found]
    return sorted(dict.fromkeys(found), key=lambda problem: (problem.file, problem.line, problem.column))


def model_problems(manifest: Manifest) -> list[ManifestProblem]:
    """Each cost limit on a model without a price, and each setting of a prompt version that its model would drop."""
    unpriced = [*_unpriced_models(manifest), *_unpriced_embedders(manifest)]
    return list(dict.fromkeys([*unpriced, *_unsupported_version_settings(manifest)]))


def budget_warnings(manifest: Manifest) -> Iterator[ManifestProblem]:
    """Each model whose requests would queue under a budget, because each must reserve the longest possible reply."""
    if not (budget := min(_budgets(manifest), key=lambda each: each.dollars, default=None)):
        return
    for loc, model in dict(found for _, found in _cost_limited_models(manifest)).items():
        reserved = None if model.max_tokens else pricing_of(model).max_cost(RequestSize(0), None)
        if reserved and reserved * _FEW_REQUESTS > budget.dollars:
            message = (
                f"each request reserves up to ${reserved:.2f} of a budget of ${budget}, so few can run at once; "
                "give the model a 'max_tokens', such as 4000"
            )
            yield _as_warning(manifest.problem(loc, message))


def sandbox_problems(manifest: Manifest) -> Iterator[ManifestProblem]:
    """Each shell that this machine cannot confine: an error if its sandbox is required, and a warning if not."""
    for loc, sandbox in sandboxes(manifest):
        if sandbox.mode == "required" and (reason := sandbox_problem()):
            yield manifest.problem((*loc, "sandbox"), f"the sandbox is required, but {reason}")
        elif sandbox.mode == "auto" and (reason := sandbox_problem()):
            yield _as_warning(manifest.problem(loc, f"an admin must approve each command, because {reason}"))


def sandboxes(manifest: Manifest) -> Iterator[tuple[Loc, SandboxConfig]]:
    owners = {("catalogue",): manifest.catalogue} | {("agents", name): agent for name, agent in manifest.agents.items()}
    for loc, owner in owners.items():
        if isinstance(owner, AcpAgentConfig) and owner.allow_terminal:
            yield loc, owner.sandbox
        for index, tool in enumerate(cast("tuple[object, ...]", getattr(owner, "tools", ()))):
            if isinstance(tool, ShellConfig) and tool.enabled:
                yield (*loc, "tools", index), tool.sandbox


def _agent_problems(manifest: Manifest, name: str) -> Iterator[ManifestProblem]:
    agent, loc = manifest.agents[name], ("agents", name)
    if isinstance(agent, AgentConfig):
        yield from _provider_problems(manifest, agent.model, (*loc, "model"))
        yield from _build_problems(manifest, name, agent, loc)
        for index, entry in enumerate(agent.capabilities):
            if not (is_import_path(entry.type) or has_unset_variable(entry)):
                try:
                    build_capability(entry, manifest.folder_of(name))
                except InvalidRequest as error:
                    yield manifest.problem((*loc, "capabilities", index), str(error).splitlines()[0])
    elif agent.type != "python" and not has_unset_variable(agent):
        try:
            build_adapter(manifest, name)
        except ManifestError as error:
            yield from error.problems


def _embedder_problems(manifest: Manifest) -> Iterator[ManifestProblem]:
    for name, base in manifest.knowledge.items():
        if base.embedder and not has_unset_variable(base.embedder):
            try:
                with suppress(ModelEnvironmentError):
                    build_embedder(base.embedder)
            except ModelSetupError as error:
                yield manifest.problem(("knowledge", name, "embedder"), str(error))


def _provider_problems(manifest: Manifest, config: ModelConfig, start: Loc) -> Iterator[ManifestProblem]:
    for loc, model in provider_models(config, start):
        if has_unset_variable(model.base_url):
            model = model.model_copy(update={"base_url": "http://unset.invalid"})
        try:
            if not has_unset_variable(model.identifier):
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
            if (tool_name := tool.name or tool.import_path) in functions:
                message = f"the agent already has the tool '{tool_name}'; drop one, or give it another `name`"
                yield manifest.problem((*loc, "tools", index), message)
            functions.add(tool_name)
    imports_output = agent.output_type and isinstance(agent.output_type.response_schema, ImportedSchemaConfig)
    changes = {
        "model": ScriptedModelConfig(),
        "capabilities": (),
        "mcp_servers": (),
        "output_type": None if imports_output else agent.output_type,
    }
    agent = cast(AgentConfig, _without_dependencies(agent.model_copy(update=changes)))
    reduced = manifest.model_copy(update={"agents": {**manifest.agents, name: agent}, "mcp_servers": ()})
    try:
        AgentBuilder(reduced, name, McpServers(manifest.folder), ModelVariants({}), NodeContract(), loc).build()
    except ManifestError as error:
        yield from error.problems


def _without_dependencies(value: object) -> object:
    """A copy in which no prompt or tool needs the user's code, the network or an unset variable."""
    match value:
        case FunctionPromptConfig():
            return StaticPromptConfig.model_construct(content="")
        case FunctionToolConfig():
            return value.model_copy(update={"enabled": False})
        case OpenApiConfig() if is_url(value.spec) or has_unset_variable((value.spec, value.base_url)):
            return value.model_copy(update={"enabled": False})
        case Config() if has_unset_variable(getattr(value, "path", None)):
            return StaticPromptConfig.model_construct(content="")
        case Config():
            return value.model_copy(update={key: _without_dependencies(part) for key, part in value})
        case tuple():
            return tuple(map(_without_dependencies, cast("tuple[object, ...]", value)))
        case dict():
            return {key: _without_dependencies(part) for key, part in cast("dict[str, object]", value).items()}
        case _:
            return value


def _storage_problems(manifest: Manifest) -> Iterator[ManifestProblem]:
    if (url := manifest.storage.url) and not has_unset_variable(url):
        try:
            database_at(url, manifest.folder)
        except InvalidRequest as error:
            yield manifest.problem(("storage", "url"), str(error))


def _import_problems(manifest: Manifest) -> Iterator[ManifestProblem]:
    for loc, import_path, owner in import_paths(manifest):
        module = re.split(r"[.:]", import_path)[0]
        if module == "__main__" or not module.isidentifier():
            continue
        agent = str(loc[1]) if loc[0] == "agents" else ""
        folders = [str(folder) for folder in (manifest.folder_of(agent), manifest.folder)]
        # Finding a top-level module runs none of its code. A folder without code gives way to an installed module.
        own = [spec for folder in folders if (spec := PathFinder.find_spec(module, [folder]))]
        installed = None if any(spec.origin for spec in own) else find_spec(module)
        specs = [installed] if installed and (installed.origin or not own) else own
        if not specs:
            message = f"there is no module '{module}', so the pool cannot start; put it in {folders[0]} or install it"
            yield _as_warning(manifest.problem(loc, message))
        elif agent in manifest.discovered_agents and import_path.endswith(":agent"):
            continue  # the module's only agent class may stand in
        elif not has_unset_variable(import_path) and all(found := [import_mistake(import_path, s) for s in specs]):
            problem = manifest.problem(loc, str(found[0]))
            yield problem if specs is own else _as_warning(problem)
        elif isinstance(owner, FunctionToolConfig) and owner.approval:
            known = parameter_names(import_path, specs[0])
            for index, message in () if known is None else unknown_arguments(owner.approval, known):
                yield manifest.problem((*loc[:-1], "approval", index, "when"), message)


def import_paths(config: Config, loc: Loc = ()) -> Iterator[tuple[Loc, str, Config]]:
    """Each import path, with its location and the entry that holds it."""
    if not getattr(config, "enabled", True):
        return
    holds_import_paths = isinstance(config, MiddlewareConfig | ListenersConfig)
    for key, value in config:
        for place, part in _children(value, (*loc, key)):
            if isinstance(part, CapabilityConfig) and is_import_path(part.type):
                yield place, part.type, part
            elif isinstance(part, Config):
                yield from import_paths(part, place)
            elif isinstance(part, str) and (key in _IMPORT_KEYS or (holds_import_paths and key != "args")):
                yield place, part, config


def _children(value: object, loc: Loc) -> list[tuple[Loc, object]]:
    if isinstance(value, dict):
        return [((*loc, key), part) for key, part in cast("dict[str, object]", value).items()]
    if isinstance(value, tuple):
        return [((*loc, index), part) for index, part in enumerate(cast("tuple[object, ...]", value))]
    return [(loc, value)]


def has_unset_variable(value: object) -> bool:
    """An unset variable stays in the text as `${NAME}`."""
    return "${" in str(value.model_dump() if isinstance(value, Config) else value)


def _as_warning(problem: ManifestProblem) -> ManifestProblem:
    return replace(problem, severity="warning")


def provider_models(config: ModelConfig, loc: Loc) -> Iterator[tuple[Loc, ProviderModelConfig]]:
    """The model, or the members of a fallback model, each with its location."""
    if isinstance(config, ProviderModelConfig):
        yield loc, config
    elif isinstance(config, FallbackModelConfig):
        for index, model in enumerate(config.models):
            yield from provider_models(model, (*loc, "models", index))


def _unpriced_models(manifest: Manifest) -> Iterator[ManifestProblem]:
    for limit, (loc, model) in _cost_limited_models(manifest):
        if not (has_unset_variable(model.identifier) or pricing_of(model).is_known):
            yield manifest.problem(
                loc,
                f"{limit} cannot be kept, because no price is known for '{model.identifier}'; "
                "give the model a 'price', such as {input: 0.2, output: 0.8} in dollars for a million tokens",
            )


def _unpriced_embedders(manifest: Manifest) -> Iterator[ManifestProblem]:
    for name, base in manifest.knowledge.items() if _budgets(manifest) else ():
        if base.embedder and not (has_unset_variable(base.embedder.identifier) or has_known_cost(base.embedder)):
            yield manifest.problem(
                ("knowledge", name, "embedder"),
                f"a budget cannot be kept, because no price is known for '{base.embedder.identifier}'; "
                "give the embedder a 'price', such as 0.02 in dollars for a million tokens",
            )


def _budgets(manifest: Manifest) -> list[PeriodBudget]:
    """The manifest's budgets, except those that an unset variable stands for."""
    limits, keys = manifest.limits.budgets, manifest.server.auth.api_keys if manifest.server.auth else ()
    texts = limits.per_user, limits.per_workspace, *(key.budget for key in keys)
    return [PeriodBudget.parse(text) for text in texts if text and not has_unset_variable(text)]


def _cost_limited_models(manifest: Manifest) -> Iterator[tuple[str, tuple[Loc, ProviderModelConfig]]]:
    """The models that a cost limit covers, each with the name of that limit."""
    budgets, auth = manifest.limits.budgets, manifest.server.auth
    overall = "limits.budgets" if budgets.per_user or budgets.per_workspace else None
    overall = "limits.cost_limit" if manifest.limits.cost_limit is not None else overall
    keys = [key for key in auth.api_keys if key.budget] if auth else []
    if limit := overall or ("a key's budget" if keys else None):
        for name, variant in manifest.model_variants.items():  # a client may choose any
            yield from ((limit, found) for found in provider_models(variant, ("model_variants", name)))
    if overall and manifest.builder.model:
        yield from ((overall, found) for found in provider_models(manifest.builder.model, ("builder", "model")))
    of_keys = _reachable_nodes(
        manifest, (n for key in keys for n in (manifest.agents if key.agents is None else key.agents))
    )
    measured = _reachable_nodes(manifest, _nodes_with_cost_conditions(manifest))
    for name, agent in manifest.agents.items():
        if not isinstance(agent, AgentConfig):
            continue
        if overall:
            limit = overall
        elif name in of_keys:
            limit = "a key's budget"
        elif agent.usage_limits.cost_limit is not None:
            limit = f"the cost_limit of '{name}'"
        elif name in measured:
            limit = "a condition's max_cost"
        else:
            continue
        yield from ((limit, found) for found in provider_models(agent.model, ("agents", name, "model")))
        for version in agent.prompt_versions.versions.values() if agent.prompt_versions else ():
            if version.model and (variant := manifest.model_variants.get(version.model)):
                yield from ((limit, found) for found in provider_models(variant, ("model_variants", version.model)))


def _nodes_with_cost_conditions(manifest: Manifest) -> Iterator[str]:
    for name, graph in manifest.graphs.items():
        if any(_measures_cost(edge.condition) for edge in graph.edges or ()):
            yield name
    for name, node in (*manifest.agents.items(), *manifest.teams.items()):
        links = getattr(node, "connections", ())
        if any(_measures_cost(link.filter_condition) or _measures_cost(link.stop_condition) for link in links):
            yield name


def _measures_cost(condition: object) -> bool:
    if isinstance(condition, CompoundCondition):
        return any(map(_measures_cost, condition.conditions))
    return isinstance(condition, CostCondition)


def _reachable_nodes(manifest: Manifest, names: Iterable[str]) -> set[str]:
    """These nodes, and all that they name as members, steps, connections, handoffs or delegates."""
    reached, pending, configs = set[str](), list(names), manifest.node_configs
    while pending:
        if (name := pending.pop()) in reached:
            continue
        reached.add(name)
        node = configs.get(name)
        pending += [part.name for key in ("members", "connections", "workers") for part in getattr(node, key, ())]
        pending += getattr(node, "handoffs", ())
        pending += [step.agent for step in getattr(node, "steps", ()) if step.agent]
        for tool in node.tools if isinstance(node, AgentConfig) else ():
            if isinstance(tool, SubagentToolConfig) and tool.enabled:
                pending += manifest.agents if tool.agents is None else tool.agents
    return reached


def _unsupported_version_settings(manifest: Manifest) -> Iterator[ManifestProblem]:
    for name, agent in manifest.agents.items():
        if not (isinstance(agent, AgentConfig) and agent.prompt_versions):
            continue
        for version_name, version in agent.prompt_versions.versions.items():
            settings = version.settings.model_dump(exclude_none=True, exclude=_SUPPORTED_EVERYWHERE)
            chosen = manifest.model_variants.get(version.model or "", agent.model)
            loc = ("agents", name, "prompt_versions", "versions", version_name, "settings")
            for _, model in provider_models(chosen, loc) if settings else ():
                try:
                    check_provider_model(model.model_copy(update=settings))
                except ModelSetupError as error:
                    if any(f"'{setting}'" in str(error) for setting in settings):  # other errors are the model's own
                        yield manifest.problem(loc, str(error))
