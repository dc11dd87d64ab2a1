"""A post is a node together with the caller that it works for when no one is there.

Work that a user has left to run unattended goes on only while that user could still ask for it.
"""

from __future__ import annotations

from dataclasses import dataclass
from urllib.parse import quote

from agentpool.manifest.triggers import ChannelConfig, TriggerConfig, name_of
from agentpool.nodes.node import AnyNode, HostContext
from agentpool.requests import Caller
from agentpool.tools.policy import reaches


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


def lapse_of(host: HostContext, caller: Caller) -> str | None:
    """Why nothing may start as this caller any more. None if it may, or if the manifest cannot tell."""
    auth = host.manifest.server.auth
    if auth is None or auth.jwt or auth.custom:  # those know of a user only while a request is there
        return None
    everyone = [host.local_caller, *(Caller(key.user, key.workspace, key.roles, key.agents) for key in auth.api_keys)]
    bearers = [each for each in everyone if (each.user, each.workspace) == (caller.user, caller.workspace)]
    if not bearers:
        return f"Its owner, {caller.user}, no longer has an API key."
    if not any(_covers(bearer, caller) for bearer in bearers):
        return f"Its owner, {caller.user}, no longer has the rights with which it was saved, and must save it again."
    return None


def _covers(now: Caller, then: Caller) -> bool:
    """The role `basic` takes rights away, so it is compared by the level that it leaves."""
    has_level = reaches(now, "standard") or not reaches(then, "standard")
    return now.agents in (None, then.agents) and has_level and {*then.roles} <= {*now.roles, "basic"}
