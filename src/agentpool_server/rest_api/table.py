"""The route table. It drives both the validation of requests and the OpenAPI document."""

from __future__ import annotations

from typing import Any

from agentpool.records import Page
from agentpool.service import AuditEntry, Feedback, Fired, IssuedKey, UsageTotals, WebhookChallenge
from agentpool_server.rest_api import (
    accounts,
    agents,
    approvals,
    automation,
    debugger,
    feedback,
    knowledge,
    runs,
    sessions,
    usage,
)
from agentpool_server.rest_api.automation import SignedOperation
from agentpool_server.rest_api.operations import JsonLines, RestOperation
from agentpool_server.shared.streams import EventStream

STREAM = {200: EventStream}
RUN = {200: runs.RunView, 202: runs.RunView}
INVOKED = dict.fromkeys(RUN, runs.RunView | runs.RunWithContext)
ANSWERED = {**RUN, 204: None}
"""204 is for an approver who may not see the run."""

KEY_REUSED = "The idempotency key was used for a different request."
NO_TRIGGERS = "The agent has no triggers."
CLOSED = "It was already answered, has expired, or its run has ended."
ALIAS_TAKEN = "The alias names another session."
CHILD = "The session belongs to a member or subagent."
BUSY = "The session has an unfinished run, or belongs to a member or subagent."
ENDED = "The run has ended, or is running a LangGraph graph."
NOT_STEERABLE = "The run has ended, or carries out a command."
NOT_PAUSED = "The run is not at a breakpoint."
NAME_TAKEN_OR_FULL = "The name is taken, or the workspace is full."
NOT_STORED = "It is not a stored agent."
UNCHANGEABLE = "It is not a stored agent, or someone has changed it meanwhile."

OPERATIONS = (
    RestOperation("GET", "/me", agents.get_me),
    RestOperation("GET", "/agents", agents.list_agents),
    RestOperation("GET", "/agents/{name}", agents.get_agent),
    RestOperation("GET", "/agents/{name}/card", agents.get_card),
    RestOperation("GET", "/agents/{name}/config", agents.get_config),
    RestOperation("GET", "/agents/{name}/snippets", agents.list_snippets),
    RestOperation("GET", "/agents/{name}/health", agents.get_health),
    RestOperation("GET", "/agents/{name}/graph", agents.get_graph),
    RestOperation("GET", "/agents/{name}/prompts", agents.list_prompts),
    RestOperation("POST", "/agents/{name}/invoke", runs.invoke, KEY_REUSED, responses=INVOKED),
    RestOperation("POST", "/agents/{name}/invoke/stream", runs.invoke_stream, KEY_REUSED, responses=STREAM),
    RestOperation("GET", "/agents/{name}/executions", automation.list_executions),
    RestOperation("GET", "/agents/{name}/statistics", automation.get_statistics),
    RestOperation("POST", "/agents/{name}/trigger", automation.trigger_agent, KEY_REUSED, responses=RUN),
    RestOperation("GET", "/agents/{name}/triggers", automation.list_triggers),
    RestOperation("GET", "/agents/{name}/alerts", automation.list_alerts),
    RestOperation("POST", "/agents/{name}/pause", automation.pause_triggers, NO_TRIGGERS),
    RestOperation("POST", "/agents/{name}/resume", automation.resume_triggers),
    SignedOperation(
        "POST",
        "/agents/{name}/webhooks/{id}",
        automation.receive_webhook,
        responses={202: Fired, 200: WebhookChallenge},
    ),
    RestOperation("GET", "/runs", runs.list_runs),
    RestOperation("GET", "/runs/{id}", runs.get_run),
    RestOperation("GET", "/runs/{id}/context", runs.get_context, "The run is queued or running."),
    RestOperation("GET", "/runs/{id}/events", runs.stream_events, responses={200: EventStream, 204: None}),
    RestOperation("POST", "/runs/{id}/steer", runs.steer_run, NOT_STEERABLE, status=202),
    RestOperation("POST", "/runs/{id}/cancel", runs.cancel_run, responses=RUN),
    RestOperation("GET", "/runs/{id}/timeline", debugger.get_timeline),
    RestOperation("GET", "/runs/{id}/requests/{request_id}", debugger.get_model_request),
    RestOperation("GET", "/runs/{id}/checkpoints", debugger.list_checkpoints),
    RestOperation("GET", "/runs/{id}/breakpoints", debugger.get_breakpoints),
    RestOperation("PUT", "/runs/{id}/breakpoints", debugger.set_breakpoints, ENDED),
    RestOperation("PATCH", "/runs/{id}/state", debugger.edit_state, NOT_PAUSED),
    RestOperation("POST", "/runs/{id}/continue", debugger.continue_run, NOT_PAUSED, responses=RUN),
    RestOperation(
        "POST", "/runs/{id}/rerun", debugger.rerun, "The run cannot be repeated from this checkpoint.", responses=RUN
    ),
    RestOperation("GET", "/approvals", approvals.list_approvals),
    RestOperation("GET", "/approvals/{id}", approvals.get_approval),
    RestOperation("POST", "/approvals/{id}/approve", approvals.approve, CLOSED, responses=ANSWERED),
    RestOperation("POST", "/approvals/{id}/reject", approvals.reject, CLOSED, responses=ANSWERED),
    RestOperation("GET", "/interrupts", approvals.list_interrupts),
    RestOperation("GET", "/interrupts/events", runs.stream_interrupts, responses=STREAM),
    RestOperation("GET", "/interrupts/{id}", approvals.get_interrupt),
    RestOperation("POST", "/interrupts/{id}/answer", approvals.answer_interrupt, CLOSED, responses=ANSWERED),
    RestOperation("GET", "/grants", approvals.list_all_grants),
    RestOperation("GET", "/usage", usage.get_usage, responses={200: Page[UsageTotals]}),
    RestOperation("GET", "/budgets", usage.list_budgets),
    RestOperation("POST", "/feedback", feedback.give_feedback, responses={201: Feedback, 200: Feedback}),
    RestOperation("GET", "/feedback", feedback.list_feedback),
    RestOperation("GET", "/feedback/totals", feedback.total_feedback),
    RestOperation("GET", "/feedback/export", feedback.export_feedback, responses={200: JsonLines}),
    RestOperation("GET", "/feedback/{id}", feedback.get_feedback),
    RestOperation("DELETE", "/feedback/{id}", feedback.delete_feedback),
    RestOperation("POST", "/sessions", sessions.create_session, ALIAS_TAKEN, status=201),
    RestOperation("GET", "/sessions", sessions.list_sessions),
    RestOperation("GET", "/sessions/{id}", sessions.get_session),
    RestOperation("PATCH", "/sessions/{id}", sessions.update_session),
    RestOperation("DELETE", "/sessions/{id}", sessions.delete_session, CHILD),
    RestOperation("GET", "/sessions/{id}/messages", sessions.list_messages),
    RestOperation("DELETE", "/sessions/{id}/messages", sessions.clear_messages, BUSY),
    RestOperation("GET", "/sessions/{id}/events", runs.stream_session, responses=STREAM),
    RestOperation("GET", "/sessions/{id}/summary", sessions.get_summary),
    RestOperation("GET", "/sessions/{id}/grants", approvals.list_grants),
    RestOperation("DELETE", "/sessions/{id}/grants/{grant_id}", approvals.revoke_grant),
    RestOperation("POST", "/sessions/{id}/fork", sessions.fork_session, ALIAS_TAKEN, status=201),
    RestOperation("GET", "/sessions/{id}/lineage", sessions.get_lineage),
    RestOperation("POST", "/agents", agents.create_agent, NAME_TAKEN_OR_FULL, status=201),
    RestOperation("PUT", "/agents/{name}", agents.replace_agent, UNCHANGEABLE),
    RestOperation("PATCH", "/agents/{name}", agents.set_agent_status, UNCHANGEABLE),
    RestOperation("DELETE", "/agents/{name}", agents.delete_agent, UNCHANGEABLE),
    RestOperation("GET", "/agents/{name}/definition", agents.get_definition, NOT_STORED),
    RestOperation("POST", "/agent-builder/parse", agents.parse_description, asks_model=True),
    RestOperation("GET", "/agent-builder/models", agents.list_models),
    RestOperation("GET", "/agent-builder/schedule", agents.explain_schedule),
    RestOperation(
        "POST", "/keys", accounts.create_key, "The server accepts no stored keys.", responses={201: IssuedKey}
    ),
    RestOperation("GET", "/keys", accounts.list_keys),
    RestOperation("DELETE", "/keys/{id}", accounts.revoke_key),
    RestOperation("GET", "/audit", accounts.list_audit, responses={200: Page[AuditEntry]}),
    RestOperation(
        "GET", "/users/{name}/export", accounts.export_user, responses={200: dict[str, list[dict[str, Any]]]}
    ),
    RestOperation("DELETE", "/users/{name}", accounts.erase_user),
    RestOperation("GET", "/knowledge", knowledge.list_knowledge_bases),
    RestOperation("GET", "/knowledge/{name}", knowledge.get_knowledge_base),
    RestOperation("GET", "/knowledge/{name}/files", knowledge.list_knowledge_files),
    RestOperation("GET", "/knowledge/{name}/search", knowledge.search_knowledge_base),
    RestOperation("GET", "/memories", knowledge.list_memories),
    RestOperation("DELETE", "/memories/{id}", knowledge.delete_memory),
    RestOperation("GET", "/connected-accounts", accounts.list_connected_accounts),
    RestOperation("DELETE", "/connected-accounts/{id}", accounts.disconnect_account),
    RestOperation("GET", "/tools", agents.list_tools),
)
