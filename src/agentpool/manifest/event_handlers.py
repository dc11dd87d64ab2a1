"""How much the log says of a node's work."""

from __future__ import annotations

from typing import Literal

from agentpool.errors import ManifestProblem
from agentpool.manifest.tree import DocumentItem

EventHandler = Literal["simple", "detailed"]

_UNSUPPORTED = "this event handler is not supported, and is ignored; use simple, detailed or 'listeners'"


def handler_names(handlers: DocumentItem, problems: list[ManifestProblem]) -> DocumentItem:
    """The names of the built-in handlers in a list. Others only watch, so a node does the same without them."""
    names: list[DocumentItem] = []
    for entry in handlers.as_list().elements:
        named = entry.with_default("handler", "simple")
        if entry.text is not None and entry.text.isidentifier():
            names.append(entry)
        elif entry.get("type").text in (None, "builtin") and named.without("type").entries.keys() == {"handler"}:
            names.append(named.get("handler"))
        else:
            problems.append(entry.place.problem(_UNSUPPORTED, "warning"))
    return handlers.holding(names)
