"""Claude Code's headers. Its subagents and its own requests, such as for a title, all carry one session id."""

from __future__ import annotations

from dataclasses import replace

from starlette.requests import Request

from agentpool.requests import RunRequest
from agentpool_server.shared.chat_turns import session_in
from agentpool_server.shared.inputs import as_auxiliary

_SESSION = "x-claude-code-session-id"
_SUBAGENT = "x-claude-code-agent-id"
_REQUEST_CLASS = "x-claude-code-request-class"
"""Sent only with `CLAUDE_CODE_GATEWAY_HINT_HEADERS=1`."""


def in_claude_codes_session(request: Request, run: RunRequest) -> RunRequest:
    """Put a turn of Claude Code's conversation in its session, and keep its other requests out of that session."""
    if (own_session := session_in(request, _SESSION)) is None:
        return run
    headers, kind = request.headers, request.headers.get(_REQUEST_CLASS)
    if kind in ("auxiliary", "compaction"):
        return as_auxiliary(run)
    if kind is None and not run.options.client_tools and headers.get("user-agent", "").startswith("claude-cli/"):
        # Either its own request, or a turn with all tools switched off, which works without a session.
        return as_auxiliary(run) if run.options.output_schema else replace(run, session=None)
    session = run.session or own_session
    return replace(run, session=f"{session}:{headers[_SUBAGENT]}" if _SUBAGENT in headers else session)
