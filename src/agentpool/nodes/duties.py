"""What a node does unasked. A network daemon reads it from the nodes of its current registry."""

from __future__ import annotations

from dataclasses import dataclass

from agentpool.manifest import Manifest
from agentpool.manifest.triggers import AlertConfig, TriggerConfig
from agentpool.requests import Caller


@dataclass(frozen=True, slots=True)
class AutomationSettings:
    triggers: tuple[TriggerConfig, ...] = ()
    alerts: tuple[AlertConfig, ...] = ()
    caller: Caller | None = None
    """Whom its triggers run as. None is the manifest's owner, whose webhook URLs alone are not screened."""

    def __bool__(self) -> bool:
        return bool(self.triggers or self.alerts)


def automation_of(manifest: Manifest, name: str) -> AutomationSettings:
    config = manifest.agents.get(name) or manifest.teams.get(name) or manifest.graphs[name]
    return AutomationSettings(config.triggers, config.alerts)
