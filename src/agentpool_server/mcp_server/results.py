"""A run that has stopped, as a tool's result. Only an answer is not marked as an error."""

from __future__ import annotations

import shlex
from typing import Any

from mcp_types import CallToolResult, TextContent

from agentpool.errors import TooManyRequests
from agentpool.interrupts import Interrupt
from agentpool.messages import as_json
from agentpool.pool import AgentPool
from agentpool.store import Run
from agentpool_server.mcp_server.peer import McpCaller
from agentpool_server.narration import describe

_CAVEATS = {"max_tokens": "The answer was cut off at the token limit. ", "refusal": "The model refused to answer. "}


def refusal(error: Exception) -> CallToolResult:
    result = CallToolResult(content=[TextContent(text=str(error))], is_error=True)
    if isinstance(error, TooManyRequests):
        details = {"code": error.code, "message": str(error), "retry_after": error.retry_after}
        result.structured_content = {"status": "refused", "error": details}
    return result


def ended(run: Run) -> CallToolResult:
    onward = f'To continue this conversation, call {run.node} again with session_id "{run.session_id}".'
    if run.error:
        return _result(run, [run.error.message, onward], error=as_json(run.error))
    if (reply := run.reply) is None:
        return _result(run, ["The run was cancelled.", onward])
    if reply.client_calls:
        said = "The run ended with calls to another client's tools, and has no answer."
        return _result(run, [said, onward], stop_reason=reply.stop_reason)
    texts = [reply.text, _CAVEATS.get(reply.stop_reason, "") + onward]
    return _result(run, texts, output=as_json(reply.content), stop_reason=reply.stop_reason)


def waiting(run: Run, pool: AgentPool, peer: McpCaller) -> CallToolResult:
    lines = [f"No answer yet: {run.node} is waiting for a person. Show this to the user; do not answer it yourself."]
    for asked in run.interrupts:
        lines += ["", describe(asked), *(f"  {place}" for place in _places(asked, pool, peer))]
    next_time = "the user is asked again if it is still open" if peer.can_elicit else "do so once they have answered"
    lines += [
        "",
        f'To get the outcome, call {run.node} with session_id "{run.session_id}" and no prompt; {next_time}. '
        "A prompt in this session, whatever it says, rejects what is waiting.",
    ]
    approvals = [{"id": i.id, "tool": i.tool, "arguments": i.arguments} for i in run.interrupts if i.kind == "approval"]
    return _result(run, ["\n".join(lines)], approvals=approvals)


def _places(asked: Interrupt, pool: AgentPool, peer: McpCaller) -> list[str]:
    if asked.kind == "approval":
        places = _places_to_approve(asked, pool, peer)
    else:
        body = '{"value": "THE REPLY"}' if asked.kind == "question" else '{"approved": true}'
        places = [f"Over REST: POST {peer.rest_url}/interrupts/{asked.id}/answer with {body}"] if peer.rest_url else []
    return places or ["It can be answered from another client of this server."]


def _places_to_approve(asked: Interrupt, pool: AgentPool, peer: McpCaller) -> list[str]:
    places: list[str] = []
    if peer.rest_url:
        places.append(f"Over REST: POST {peer.rest_url}/approvals/{asked.id}/approve (or /reject)")
    manifest, database = pool.manifest.path, pool.get_context().storage.path
    if manifest and database and peer.caller.is_admin:  # the server's paths are no one else's business
        words = ["agentpool", "approvals", "approve", str(manifest.absolute()), asked.id, f"--db=sqlite:///{database}"]
        places.append(f"In a terminal: {shlex.join(words)} (or reject)")
    return places


def _result(run: Run, texts: list[str], **fields: Any) -> CallToolResult:
    return CallToolResult(
        content=[TextContent(text=text) for text in texts if text],
        structured_content={"session_id": run.session_id, "run_id": run.id, "status": run.status, **fields},
        is_error="output" not in fields,
    )
