"""The listener behind a node's `event_handlers`, which logs its work."""

from __future__ import annotations

import logging
from collections.abc import Collection

from agentpool.manifest import redact
from agentpool.messages import as_text
from agentpool.nodes.listeners import Listener, RunCompletedNotice, ToolExecutedNotice

logger = logging.getLogger(__name__)

_SHOWN = 500


def work_logger(node: str, secrets: Collection[str], *, detailed: bool) -> Listener:
    async def log(notice: ToolExecutedNotice | RunCompletedNotice) -> None:
        if notice.node != node:
            return
        if isinstance(notice, ToolExecutedNotice):
            line = f"called {notice.tool} ({notice.result.outcome})"
            details = [notice.arguments, notice.result.content]
        else:
            line, details = "answered", [notice.reply.text]
        # Cut only once it is redacted, or half a secret could remain.
        shown = " -> ".join(repr(redact(as_text(detail), secrets)[:_SHOWN]) for detail in details if detailed)
        logger.info("%s %s in %s%s", node, line, notice.run_id, shown and f": {shown}")

    return log
