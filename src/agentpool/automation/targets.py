"""The nodes that have triggers or alerts, each with the user that its triggered runs act as."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from agentpool.manifest.triggers import ChannelConfig, TriggerConfig, effective_name
from agentpool.nodes.node import AnyNode, HostContext
from agentpool.requests import Caller
from agentpool.store import api_keys
from agentpool.store.outbox import NoticeAddress
from agentpool.store.shared_timestamps import TimestampKey, TimestampKind


class TargetKey(NamedTuple):
    """Identifies a target in the store, across reloads and restarts."""

    workspace: str
    node: str

    def timestamp(self, kind: TimestampKind, name: str = "", variant: str = "") -> TimestampKey:
        return TimestampKey(kind, self.workspace, self.node, name, variant)

    def address(self, source: Literal["alert", "trigger"], name: str) -> NoticeAddress:
        return NoticeAddress(workspace=self.workspace, node=self.node, source=source, name=name)


@dataclass(frozen=True, slots=True)
class TriggerTarget:
    """A node, and the user that its triggered runs act as."""

    node: AnyNode
    caller: Caller

    @classmethod
    def of(cls, host: HostContext, node: AnyNode) -> TriggerTarget:
        return cls(node, node.agentpool_automation.caller or host.local_caller)

    @property
    def key(self) -> TargetKey:
        return TargetKey(self.caller.workspace, self.node.name)

    @property
    def triggers(self) -> dict[str, TriggerConfig]:
        return {effective_name(trigger): trigger for trigger in self.node.agentpool_automation.triggers}

    @property
    def channels(self) -> dict[NoticeAddress, ChannelConfig]:
        """The webhooks of its alerts and triggers."""
        alerts = {self.key.address("alert", alert.id): alert for alert in self.node.agentpool_automation.alerts}
        notified = {self.key.address("trigger", name): t.notify for name, t in self.triggers.items() if t.notify}
        return {**alerts, **notified}


def all_targets(host: HostContext) -> dict[TargetKey, TriggerTarget]:
    """The manifest's nodes and the stored agents that have triggers or alerts."""
    targets = (
        TriggerTarget.of(host, node) for node in (*host.registry.values(), *host.stored) if node.agentpool_automation
    )
    return {target.key: target for target in targets}


async def credential_problem(host: HostContext, owner: Caller) -> str | None:
    """Why no run may start as this user any more. None if one may, or if the pool cannot tell.

    Unattended work continues only while its owner could still request it.
    """
    auth = host.manifest.server.auth
    used_stored_key = (owner.key_id or "").startswith(api_keys.ID_PREFIX)
    if auth is None or ((auth.jwt or auth.custom) and not used_stored_key):  # these know a user only during a request
        return None
    stored = await host.storage.read(api_keys.active, owner.workspace, owner.key_holder) if auth.stored_keys else []
    known = [host.local_caller, *auth.key_callers.values(), *(key.caller for key in stored)]
    credentials = [each for each in known if (each.user, each.workspace) == (owner.key_holder, owner.workspace)]
    if owner.user != owner.key_holder:
        credentials = [each for each in credentials if each.can_name_end_users]
    if not credentials:
        return f"Its owner, {owner.user}, no longer has an API key."
    if not any(each.has_rights_of(owner) and each.budget in (None, owner.budget) for each in credentials):
        return f"Its owner, {owner.user}, no longer has the rights with which it was saved, and must save it again."
    return None
