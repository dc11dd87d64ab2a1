"""What a node does unasked. A network daemon reads it from the nodes of its current registry."""

from __future__ import annotations

from dataclasses import dataclass

from agentpool.errors import Problem
from agentpool.manifest import Manifest
from agentpool.manifest.triggers import AlertConfig, TriggerConfig, metric_mistake
from agentpool.requests import Caller


@dataclass(frozen=True, slots=True)
class Duties:
    triggers: tuple[TriggerConfig, ...] = ()
    alerts: tuple[AlertConfig, ...] = ()
    caller: Caller | None = None
    """Whom its triggers run as. None is the manifest's owner, whose webhook URLs alone are not screened."""

    def __bool__(self) -> bool:
        return bool(self.triggers or self.alerts)


def duties_of(manifest: Manifest, name: str) -> Duties:
    config = manifest.agents.get(name) or manifest.teams.get(name) or manifest.graphs[name]
    return Duties(config.triggers, config.alerts)


def metric_problems(manifest: Manifest, name: str, schema: dict[str, object] | None) -> list[Problem]:
    """The alerts of an agent that no answer with this schema could set off."""
    config = manifest.agents[name]
    if schema is None and config.type != "native":  # it may answer with JSON all the same
        return []
    return [
        manifest.problem(("agents", name, "alerts", index, "metric"), f"metric: {mistake}")
        for index, alert in enumerate(config.alerts)
        if (mistake := metric_mistake(alert.metric, schema))
    ]
