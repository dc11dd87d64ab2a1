"""Checks on models that need the whole manifest, and no key."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from agentpool.errors import ManifestProblem
from agentpool.manifest import (
    AgentConfig,
    CompoundCondition,
    CostCondition,
    FallbackModelConfig,
    Manifest,
    ModelConfig,
    ProviderModelConfig,
    SubagentToolConfig,
)
from agentpool.manifest.document import Loc
from agentpool.models.providers import ModelSetupError, check_provider_model, has_known_price

_SUPPORTED_EVERYWHERE = {"temperature", "max_tokens", "top_p"}


def model_problems(manifest: Manifest) -> list[ManifestProblem]:
    """Each limit on cost that could never be reached, and each setting of a prompt version that would be dropped."""
    return list(dict.fromkeys([*_unpriced(manifest), *_unsupported_version_settings(manifest)]))


def provider_models(config: ModelConfig, loc: Loc) -> Iterator[tuple[Loc, ProviderModelConfig]]:
    """The model, or those of a fallback, each with its place."""
    if isinstance(config, ProviderModelConfig):
        yield loc, config
    elif isinstance(config, FallbackModelConfig):
        for index, model in enumerate(config.models):
            yield from provider_models(model, (*loc, "models", index))


def _unpriced(manifest: Manifest) -> Iterator[ManifestProblem]:
    for limit, (loc, model) in _limited_models(manifest):
        if "${" not in model.identifier and not has_known_price(model):
            yield manifest.problem(
                loc,
                f"{limit} cannot be kept, because no price is known for '{model.identifier}'; "
                "give the model a 'price', such as {input: 0.2, output: 0.8} in dollars for a million tokens",
            )


def _limited_models(manifest: Manifest) -> Iterator[tuple[str, tuple[Loc, ProviderModelConfig]]]:
    """The models that a limit on cost covers, each after the limit's name."""
    if manifest.limits.cost_limit is not None:
        for name, variant in manifest.model_variants.items():  # a client may choose any
            yield from (("limits.cost_limit", found) for found in provider_models(variant, ("model_variants", name)))
    measured = _reached_from(manifest, _nodes_with_cost_conditions(manifest))
    for name, agent in manifest.agents.items():
        if not isinstance(agent, AgentConfig):
            continue
        if manifest.limits.cost_limit is not None:
            limit = "limits.cost_limit"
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


def _reached_from(manifest: Manifest, names: Iterable[str]) -> set[str]:
    """These nodes, and all that they name as members, steps, connections or delegates."""
    reached, pending = set[str](), list(names)
    while pending:
        if (name := pending.pop()) in reached:
            continue
        reached.add(name)
        node = manifest.agents.get(name) or manifest.teams.get(name) or manifest.graphs.get(name)
        pending += [part.name for key in ("members", "connections", "workers") for part in getattr(node, key, ())]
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
                    if any(f"'{setting}'" in str(error) for setting in settings):  # the rest is the model's own
                        yield manifest.problem(loc, str(error))
