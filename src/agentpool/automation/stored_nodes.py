"""From a stored definition to a node, made of one manifest's models and tools."""

from __future__ import annotations

from typing import Any

from pydantic import ValidationError
from pydantic_ai.models import Model
from pydantic_ai.usage import UsageLimits

from agentpool.errors import RunError
from agentpool.manifest import response_model
from agentpool.manifest.stored_agents import AgentDefinition
from agentpool.manifest.values import suggest
from agentpool.nodes.agent import Agent
from agentpool.nodes.catalogue import catalogue_of
from agentpool.nodes.duties import AutomationSettings
from agentpool.nodes.host import HostContext
from agentpool.nodes.node import AnyNode, MessageNode
from agentpool.nodes.shelf import StoredAgentEntry
from agentpool.nodes.turn import Turn
from agentpool.requests import Caller
from agentpool.store.stored_agents import StoredAgent

RETRIES = 3
"""No one is there to ask again, so the model gets more tries at mending a call than a manifest's agent does."""


class BrokenStoredAgent(MessageNode[Any, Any]):
    """Stands in for an agent that can no longer be built, so that its runs and its alert's checks fail aloud."""

    kind = "native"

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name)
        self._reason = reason

    async def process(self, turn: Turn) -> Any:
        raise RunError(f"{self.name} must be edited before it can run. {self._reason}", "misconfigured")


async def model_for(host: HostContext, owner: Caller, name: str | None) -> Model:
    """A model that this caller's stored agents may use, or for None the first of them. Raises `RunError`."""
    offered = host.manifest.stored_agents.models or host.models.names
    allowed = [each for each in offered if each in host.models_for(owner)]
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


async def stock_shelf(host: HostContext, records: list[StoredAgent]) -> None:
    """Put these agents on a host's shelf, in place of all that it held. Only the changed ones are built."""
    workspaces: dict[str, dict[str, StoredAgentEntry]] = {}
    for record in records if host.manifest.stored_agents.max_per_workspace else ():
        if record.name not in host.registry:
            known = host.stored.find(record.owner.workspace, record.name)
            shelved = (
                known if known and known.record == record else StoredAgentEntry(await _node_of(host, record), record)
            )
            workspaces.setdefault(record.owner.workspace, {})[record.name] = shelved
    host.stored.workspaces = workspaces


async def _node_of(host: HostContext, record: StoredAgent) -> AnyNode:
    try:
        definition = AgentDefinition.model_validate(record.definition)
    except ValidationError as error:  # such as a time zone that only another machine knows
        node = BrokenStoredAgent(record.name, f"Its {error.errors()[0]['loc'][0]} is not valid here.")
    else:
        try:
            node = _agent_of(host, definition, await model_for(host, record.owner, definition.model))
        except RunError as error:
            node = BrokenStoredAgent(record.name, str(error))
        node.description, node.display_name = definition.description, definition.display_name or record.name
        trigger, check = definition.trigger, definition.check
        node.automation = AutomationSettings((trigger,) if trigger else (), (check,) if check else (), record.owner)
    node.bind(host)
    node.seal()
    return node


def _agent_of(host: HostContext, definition: AgentDefinition, model: Model) -> AnyNode:
    manifest, response = host.manifest, definition.response
    tools, toolsets = catalogue_of(host).choose(definition.tools)
    return Agent(
        definition.name,
        model=model,
        system_prompt=definition.system_prompt,
        tools=tools,
        toolsets=toolsets,
        search_above=manifest.catalogue.search_above,
        output_type=response_model(response, manifest.folder) if response else str,
        usage_limits=UsageLimits(**manifest.stored_agents.usage_limits.model_dump()),
        retries={"tools": RETRIES, "output": RETRIES},
    )
