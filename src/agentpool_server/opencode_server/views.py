"""Sessions, failures, usage and file changes as OpenCode words them. Its objects omit a field rather than send null."""

from __future__ import annotations

import difflib
import hashlib
import re
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from agentpool.errors import Failure
from agentpool.events import PlanEntry
from agentpool.messages import FileChange, Usage
from agentpool.store import Session
from agentpool.tools.texts import lines_of

Json = dict[str, Any]
News = tuple[str, Json]
"""An event's type and properties."""

VERSION = "1.19.5"
"""The release of OpenCode whose API this is."""
PROVIDER = PROJECT = "agentpool"
OWN_MODEL = "own"

ABORTED: Json = {"name": "MessageAbortedError", "data": {"message": "The run was cancelled."}}


def present(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def milliseconds(time: datetime) -> int:
    return int(time.timestamp() * 1000)


def message_id(own_id: str) -> str:
    """Clients of other protocols choose ids that OpenCode would not accept."""
    if re.fullmatch(r"msg\w*", own_id, re.ASCII):
        return own_id
    return f"msg_{hashlib.sha256(own_id.encode()).hexdigest()[:32]}"


def renamed(own_id: str, prefix: str) -> str:
    return f"{prefix}_{own_id.partition('_')[2]}"


def session_view(session: Session, directory: str) -> Json:
    """`directory` stands in for the folder of a session that has none."""
    untitled = f"@{session.node} subagent" if session.parent_id else "New session"
    return present(
        id=session.id,
        slug=session.alias or session.id,
        projectID=PROJECT,
        directory=session.cwd or directory,
        parentID=session.parent_id,
        title=session.title or untitled,
        agent=session.node,
        version=VERSION,
        metadata=session.metadata or None,
        time={"created": milliseconds(session.created_at), "updated": milliseconds(session.updated_at)},
        revert={"messageID": message_id(session.rewound_to)} if session.rewound_to else None,
    )


def session_news(kind: str, view: Json) -> News:
    return f"session.{kind}", {"sessionID": view["id"], "info": view}


def error_view(failure: Failure) -> Json:
    if not failure.code.startswith("model_"):
        return {"name": "UnknownError", "data": {"message": failure.message}}
    passing = failure.code in ("model_unavailable", "model_rate_limited")
    return {"name": "APIError", "data": {"message": failure.message, "isRetryable": passing}}


def usage_view(usage: Usage) -> Json:
    """OpenCode adds its counts up, whereas our totals include what was cached and reasoned."""
    tokens = {
        "input": max(usage.input_tokens - usage.cached_tokens, 0),
        "output": max(usage.output_tokens - usage.reasoning_tokens, 0),
        "reasoning": usage.reasoning_tokens,
        "cache": {"read": usage.cached_tokens, "write": 0},
    }
    return {"cost": usage.cost or 0, "tokens": tokens}


def todos_view(entries: Iterable[PlanEntry]) -> list[Json]:
    return [{"content": entry.text, "status": entry.status, "priority": "medium"} for entry in entries]


def diff_view(change: FileChange, directory: str) -> Json:
    name = change.path.removeprefix(directory.rstrip("/") + "/")
    lines = list(difflib.unified_diff(lines_of(change.old or ""), lines_of(change.new), name, name, lineterm=""))
    return {
        "file": name,
        "patch": "".join(f"{line}\n" for line in lines),
        "additions": sum(line.startswith("+") for line in lines[2:]),
        "deletions": sum(line.startswith("-") for line in lines[2:]),
        "status": "added" if change.old is None else "modified",
    }


def patch_of(changes: Iterable[FileChange], directory: str) -> str:
    return "".join(diff_view(change, directory)["patch"] for change in changes)


def diff_news(session_id: str, changes: Iterable[FileChange], directory: str) -> News:
    return "session.diff", {"sessionID": session_id, "diff": [diff_view(change, directory) for change in changes]}
