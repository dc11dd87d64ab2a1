"""Work that a user has left to run unattended goes on only while that user could still ask for it."""

from __future__ import annotations

from agentpool.nodes.host import HostContext
from agentpool.requests import Caller
from agentpool.tools.permissions import reaches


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
