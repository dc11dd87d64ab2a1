"""What a definition must meet beyond its shape. Each refusal starts with the field that it is about."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice, pairwise

from agentpool.automation.stored_nodes import model_for
from agentpool.errors import Forbidden, InvalidRequest, RunError
from agentpool.manifest import Manifest, response_model
from agentpool.manifest.metrics import metric_mistake
from agentpool.manifest.stored_agents import AgentDefinition
from agentpool.manifest.values import suggest
from agentpool.messages import now
from agentpool.nodes.catalogue import catalogue_of
from agentpool.nodes.host import HostContext
from agentpool.requests import Caller
from agentpool.tools.catalogue import CatalogueEntry
from agentpool.tools.permissions import reaches
from agentpool.urls import UrlScreen

TICKS_LOOKED_AT = 130


def check_author(manifest: Manifest, caller: Caller) -> None:
    """Raises `Forbidden` unless this caller may draft and store agents."""
    config = manifest.stored_agents
    if not config.max_per_workspace:
        raise Forbidden("This server stores no agents: `stored_agents.max_per_workspace` is 0.")
    if caller.agents is not None:
        raise Forbidden("A credential that is limited to some agents cannot make others.")
    if not reaches(caller, config.permission_level):
        raise Forbidden(f"Making agents needs the permission level {config.permission_level}.")


async def check_definition(host: HostContext, definition: AgentDefinition, owner: Caller) -> None:
    """Raises `InvalidRequest`, or `Forbidden` for a model or tool that is above its owner's level."""
    try:
        await model_for(host, owner, definition.model)
    except RunError as error:
        refusal = Forbidden if error.failure.code == "refused" else InvalidRequest
        raise refusal(f"model: {error}") from None
    check_parts(host.manifest, definition, await catalogue_of(host).entries(owner) if definition.tools else ())
    screen = UrlScreen(host.manifest.server.allow_private_urls)
    for key, channel in definition.channels():
        try:
            if channel.webhook:
                await screen.check(channel.webhook)
            elif definition.status != "draft":
                raise InvalidRequest("Give the URL that messages go to, or save the agent as a draft.")
        except InvalidRequest as error:
            raise InvalidRequest(f"{key}.webhook: {error}") from None


def check_parts(manifest: Manifest, definition: AgentDefinition, catalogue: Sequence[CatalogueEntry]) -> None:
    """The checks of its tools, schedule and alert. Raises as `check_definition` does."""
    entries = {entry.name: entry for entry in catalogue}
    for index, name in enumerate(definition.tools):
        if name not in entries:
            allowed = (entry.name for entry in catalogue if entry.allowed)
            raise InvalidRequest(f"tools.{index}: the catalogue has no tool '{name}'; {suggest(name, allowed)}")
        if not entries[name].allowed:
            level = entries[name].permission_level
            raise Forbidden(f"tools.{index}: {name} needs the permission level {level}, which the agent's owner lacks.")
    if trigger := definition.trigger:
        least = manifest.stored_agents.min_interval
        ticks = islice(trigger.ticks(now()), TICKS_LOOKED_AT)
        if any((later - earlier).total_seconds() < least for earlier, later in pairwise(ticks)):
            raise InvalidRequest(f"schedule.cron: its ticks must be at least {least:g} s apart.")
    elif definition.notify:
        raise InvalidRequest("notify: it tells of scheduled runs, so give a schedule too.")
    if (alert := definition.alert) and (response := definition.response):
        schema = response_model(response, manifest.folder).model_json_schema(mode="serialization")
        if mistake := metric_mistake(alert.metric, schema):
            raise InvalidRequest(f"alert.metric: {mistake}")
