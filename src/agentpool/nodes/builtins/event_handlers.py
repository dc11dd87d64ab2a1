"""The listener behind a node's `event_handlers`, which logs its work."""

from __future__ import annotations

import json
import logging
from collections.abc import Collection

from agentpool.manifest import redact
from agentpool.messages import as_text
from agentpool.nodes.listeners import Listener, RunCompletedNotice, ToolExecutedNotice

logger = logging.getLogger(__name__)

_SHOWN = 500


def work_logger(node: str, secrets: Collection[str], *, detailed: bool) -> Listener:
    secrets = {*secrets, *(json.dumps(secret, ensure_ascii=False)[1:-1] for secret in secrets)}  # as in arguments

    def quoted(value: object) -> str:
        """Cut and escaped only once it is redacted, or a secret could remain in part or in another form."""
        return repr(redact(as_text(value), secrets)[:_SHOWN])

    async def log(notice: ToolExecutedNotice | RunCompletedNotice) -> None:
        if notice.node != node:
            return
        if isinstance(notice, ToolExecutedNotice):
            line = f"called {quoted(notice.tool)[1:-1]} ({notice.result.outcome})"  # the model wrote the name
            details = [notice.arguments, notice.result.content]
        else:
            line, details = "answered", [notice.reply.text]
        shown = " -> ".join(quoted(detail) for detail in details if detailed)
        logger.info("%s %s in %s%s", node, line, notice.run_id, shown and f": {shown}")

    return log
