"""A post is a node together with the caller that it works for when no one is there."""

from __future__ import annotations

from dataclasses import dataclass
from urllib.parse import quote

from agentpool.manifest.triggers import ChannelConfig, TriggerConfig, name_of
from agentpool.nodes.host import HostContext
from agentpool.nodes.node import AnyNode
from agentpool.requests import Caller


@dataclass(frozen=True, slots=True)
class TriggerTarget:
    node: AnyNode
    caller: Caller

    @classmethod
    def of(cls, host: HostContext, node: AnyNode) -> TriggerTarget:
        return cls(node, node.automation.caller or host.local_caller)

    @property
    def key(self) -> str:
        return key_of(self.node.name, self.caller.workspace)

    @property
    def triggers(self) -> dict[str, TriggerConfig]:
        return {name_of(trigger): trigger for trigger in self.node.automation.triggers}

    @property
    def channels(self) -> dict[str, ChannelConfig]:
        """Each of its webhooks, by its address in the outbox."""
        alerts = {self.address("alert", alert.id): alert for alert in self.node.automation.alerts}
        notified = {self.address("trigger", name): t.notify for name, t in self.triggers.items() if t.notify}
        return {**alerts, **notified}

    def address(self, kind: str, name: str) -> str:
        return f"{kind} {name} {self.key}"


def key_of(node: str, workspace: str) -> str:
    """Names a post in the store, across reloads and restarts. It is always two words, so it can end other keys."""
    return f"{node} {quote(workspace)}"


def posts_in(host: HostContext) -> dict[str, TriggerTarget]:
    """Those of the nodes, stored ones too, that have triggers or alerts, by their keys."""
    posts = (TriggerTarget.of(host, node) for node in (*host.registry.values(), *host.stored) if node.automation)
    return {post.key: post for post in posts}
