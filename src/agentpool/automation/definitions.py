"""Stored agents' definitions: the checks for saving one, and the node that is built from it.

An error about a definition starts with the field that it concerns.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice, pairwise
from typing import Any

from pydantic import ValidationError
from pydantic_ai.models import Model
from pydantic_ai.usage import UsageLimits

from agentpool.agents.agent import Agent
from agentpool.build.registry import build_catalogue
from agentpool.errors import Forbidden, InvalidRequest, RunError
from agentpool.manifest import Manifest, response_model
from agentpool.manifest.checks import metric_error
from agentpool.manifest.stored_agents import AgentDefinition
from agentpool.manifest.values import suggest
from agentpool.messages import now
from agentpool.nodes.host import StoredAgentEntry
from agentpool.nodes.node import AnyNode, HostContext, MessageNode, Turn
from agentpool.nodes.settings import AutomationSettings, PromptVersions
from agentpool.requests import Caller
from agentpool.store.stored_agents import StoredAgent
from agentpool.tools.catalogue import CatalogueEntry
from agentpool.tools.policy import meets_level
from agentpool.urls import UrlScreen

RETRIES = 3
"""More than a manifest's agent gets, since no user is present to repeat a request that fails."""
TICKS_CHECKED = 130
"""How many of a schedule's next ticks are checked against `min_interval`."""


def check_author(manifest: Manifest, caller: Caller) -> None:
    """Raises `Forbidden` unless this caller may draft and store agents."""
    config = manifest.stored_agents
    if not config.max_per_workspace:
        raise Forbidden("This server stores no agents: `stored_agents.max_per_workspace` is 0.")
    if caller.agents is not None:
        raise Forbidden("A credential that is limited to some agents cannot make others.")
    if not meets_level(caller, config.permission_level):
        raise Forbidden(f"Making agents needs the permission level {config.permission_level}.")


async def check_definition(host: HostContext, definition: AgentDefinition, owner: Caller) -> None:
    """Raises `InvalidRequest`, or `Forbidden` for a model or tool that is above its owner's level."""
    try:
        await resolve_model(host, owner, definition.model)
    except RunError as error:
        error_type = Forbidden if error.failure.code == "refused" else InvalidRequest
        raise error_type(f"model: {error}") from None
    check_settings(host.manifest, definition, await build_catalogue(host).entries(owner) if definition.tools else ())
    screen = UrlScreen(host.manifest.server.allow_private_urls)
    for key, channel in definition.channels():
        try:
            if channel.webhook:
                await screen.check(channel.webhook)
            elif definition.status != "draft":
                raise InvalidRequest("Give the URL that messages go to, or save the agent as a draft.")
        except InvalidRequest as error:
            raise InvalidRequest(f"{key}.webhook: {error}") from None


def check_settings(manifest: Manifest, definition: AgentDefinition, catalogue: Sequence[CatalogueEntry]) -> None:
    """Check a definition's tools, schedule and alert. Raises as `check_definition` does."""
    entries = {entry.name: entry for entry in catalogue}
    for index, name in enumerate(definition.tools):
        if name not in entries:
            allowed = (entry.name for entry in catalogue if entry.allowed)
            raise InvalidRequest(f"tools.{index}: the catalogue has no tool '{name}'; {suggest(name, allowed)}")
        if not entries[name].allowed:
            level = entries[name].permission_level
            raise Forbidden(f"tools.{index}: {name} needs the permission level {level}, which the agent's owner lacks.")
    if trigger := definition.trigger:
        min_interval = manifest.stored_agents.min_interval
        ticks = islice(trigger.ticks(now()), TICKS_CHECKED)
        if any((later - earlier).total_seconds() < min_interval for earlier, later in pairwise(ticks)):
            raise InvalidRequest(f"schedule.cron: its ticks must be at least {min_interval:g} s apart.")
    elif definition.notify:
        raise InvalidRequest("notify: it tells of scheduled runs, so give a schedule too.")
    if (alert := definition.alert) and (response := definition.response):
        schema = response_model(response, manifest.folder).model_json_schema(mode="serialization")
        if mistake := metric_error(alert.metric, schema):
            raise InvalidRequest(f"alert.metric: {mistake}")


def allowed_models(host: HostContext, owner: Caller) -> list[str]:
    """The model variants that this user's stored agents may use, their default first."""
    return [name for name in _offered_models(host) if name in host.models_for(owner)]


def _offered_models(host: HostContext) -> Sequence[str]:
    return host.manifest.stored_agents.models or host.models.names


async def resolve_model(host: HostContext, owner: Caller, name: str | None) -> Model:
    """The named model, or for None the first that this user's stored agents may use. Raises `RunError`."""
    offered, allowed = _offered_models(host), allowed_models(host, owner)
    if name is not None and name not in offered:
        raise RunError(f"Stored agents have no model '{name}'; {suggest(name, allowed)}.", "invalid_input")
    if offered:
        name = name or (allowed or offered)[0]
        host.check_model(owner, name)
        return await host.models.get(name)
    nodes = [host.registry.get(host.manifest.default_agent or ""), *host.registry.values()]
    if model := next((node.model for node in nodes if isinstance(node, Agent)), None):
        return model
    raise RunError("The manifest declares no model. Add one to its `model_variants`.", "misconfigured")


async def load_agents(host: HostContext, records: list[StoredAgent]) -> None:
    """Replace a host's stored agents with these. Only those that have changed are built again."""
    workspaces: dict[str, dict[str, StoredAgentEntry[AnyNode]]] = {}
    for record in records if host.manifest.stored_agents.max_per_workspace else ():
        if record.name not in host.registry:
            known = host.stored.find(record.owner.workspace, record.name)
            entry = (
                known if known and known.record == record else StoredAgentEntry(await _build_node(host, record), record)
            )
            workspaces.setdefault(record.owner.workspace, {})[record.name] = entry
    host.stored.workspaces = workspaces


class BrokenStoredAgent(MessageNode[Any, Any]):
    """Replaces an agent that can no longer be built, so that its runs and alert checks fail with the reason."""

    kind = "native"

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name)
        self._reason = reason

    async def process(self, turn: Turn) -> Any:
        raise RunError(f"{self.name} must be edited before it can run. {self._reason}", "misconfigured")


async def _build_node(host: HostContext, record: StoredAgent) -> AnyNode:
    try:
        definition = AgentDefinition.model_validate(record.definition)
    except ValidationError as error:  # such as a time zone that only another machine knows
        node = BrokenStoredAgent(record.name, f"Its {error.errors()[0]['loc'][0]} is not valid here.")
    else:
        try:
            node = _build_agent(host, definition, await resolve_model(host, record.owner, definition.model))
        except RunError as error:
            node = BrokenStoredAgent(record.name, str(error))
        node.description, node.display_name = definition.description, definition.display_name or record.name
        trigger, check = definition.trigger, definition.alert_config
        node.agentpool_automation = AutomationSettings(
            (trigger,) if trigger else (), (check,) if check else (), record.owner
        )
    node.bind(host)
    node.seal()
    return node


def _build_agent(host: HostContext, definition: AgentDefinition, model: Model) -> AnyNode:
    manifest, response = host.manifest, definition.response
    tools, toolsets = build_catalogue(host).choose(definition.tools)
    return Agent(
        definition.name,
        model=model,
        system_prompt=definition.system_prompt,
        prompt_versions=PromptVersions.of_text(definition.system_prompt),
        tools=tools,
        toolsets=toolsets,
        search_above=manifest.catalogue.search_above,
        output_type=response_model(response, manifest.folder) if response else str,
        usage_limits=UsageLimits(**manifest.stored_agents.usage_limits.model_dump()),
        retries={"tools": RETRIES, "output": RETRIES},
    )
