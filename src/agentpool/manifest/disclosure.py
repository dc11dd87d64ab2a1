"""A node's entry in the manifest, as it may be shown."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any, cast

from agentpool.manifest.root import Manifest
from agentpool.manifest.variables import URL_SECRET, redact

HIDDEN = "[redacted]"

# By name as well as by value, since `Manifest.secrets` leaves out the shortest.
_SECRET_KEY = re.compile(r"(.*[_-])?(key|token|secret|password|credentials?|webhook|headers|env|env_vars)", re.I)


def disclosed(manifest: Manifest, name: str) -> dict[str, Any] | None:
    """The keys that were set, with secrets hidden. None for a node that the manifest does not define."""
    if not (config := {**manifest.agents, **manifest.teams, **manifest.graphs}.get(name)):
        return None
    return _screened(config.model_dump(mode="json", exclude_unset=True, warnings=False), manifest.secrets)


def _screened(value: Any, secrets: Collection[str], secret: bool = False) -> Any:
    if isinstance(value, dict):
        return {
            "from" if key == "from_" else key: _screened(item, secrets, secret or bool(_SECRET_KEY.fullmatch(key)))
            for key, item in cast(dict[str, Any], value).items()
        }
    if isinstance(value, list):
        return [_screened(item, secrets, secret) for item in cast(list[Any], value)]
    if secret and value is not None:
        return HIDDEN
    if isinstance(value, str):
        return redact(URL_SECRET.sub(_without_secret, value), secrets, everywhere=True)
    return value


def _without_secret(found: re.Match[str]) -> str:
    start, end = found.span(1 if found[1] else 2)
    return found.string[found.start() : start] + HIDDEN + found.string[end : found.end()]
