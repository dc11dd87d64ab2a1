"""The route table. It drives both the validation of requests and the OpenAPI document."""

from __future__ import annotations

from typing import Any

from agentpool.interrupts import Interrupt
from agentpool.messages import Message
from agentpool.records import Page
from agentpool.service import (
    ApiKey,
    AuditEntry,
    BudgetStatus,
    CatalogueEntry,
    Checkpoint,
    ConnectedAccount,
    Draft,
    Execution,
    Feedback,
    FeedbackTotals,
    Fired,
    Grant,
    IssuedKey,
    KnowledgeBaseState,
    KnowledgeFile,
    ModelExchange,
    SavedAgent,
    SessionGrant,
    Statistics,
    Trace,
    TriggerState,
    UsageTotals,
    UserMemory,
    WebhookChallenge,
)
from agentpool_server.rest_api import (
    accounts,
    agents,
    approvals,
    automation,
    connected_accounts,
    debugger,
    feedback,
    knowledge,
    memories,
    runs,
    sessions,
    usage,
)
from agentpool_server.rest_api.automation import SignedOperation
from agentpool_server.rest_api.operations import JsonLines, RestOperation
from agentpool_server.shared.streams import EventStream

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
    RestOperation("GET", "/me", agents.get_me, {200: agents.Me}),
    RestOperation("GET", "/agents", agents.list_agents, {200: Page[agents.ListedAgent]}),
    RestOperation("GET", "/agents/{name}", agents.get_agent, {200: agents.ListedAgent}),
    RestOperation("GET", "/agents/{name}/card", agents.get_card, {200: agents.AgentCard}),
    RestOperation("GET", "/agents/{name}/config", agents.get_config, {200: agents.AgentSettings}),
    RestOperation("GET", "/agents/{name}/snippets", agents.list_snippets, {200: Page[agents.Snippet]}),
    RestOperation("GET", "/agents/{name}/health", agents.get_health, {200: agents.AgentHealth}),
    RestOperation("GET", "/agents/{name}/graph", agents.get_graph, {200: agents.AgentGraph}),
    RestOperation("GET", "/agents/{name}/prompts", agents.list_prompts, {200: Page[agents.PromptView]}),
    RestOperation("POST", "/agents/{name}/invoke", runs.invoke, INVOKED, KEY_REUSED),
    RestOperation("POST", "/agents/{name}/invoke/stream", runs.invoke_stream, {200: EventStream}, KEY_REUSED),
    RestOperation("GET", "/agents/{name}/executions", automation.list_executions, {200: Page[Execution]}),
    RestOperation("GET", "/agents/{name}/statistics", automation.get_statistics, {200: Statistics}),
    RestOperation("POST", "/agents/{name}/trigger", automation.trigger_agent, RUN, KEY_REUSED),
    RestOperation("GET", "/agents/{name}/triggers", automation.list_triggers, {200: Page[TriggerState]}),
    RestOperation("GET", "/agents/{name}/alerts", automation.list_alerts, {200: Page[automation.AlertView]}),
    RestOperation("POST", "/agents/{name}/pause", automation.pause_triggers, {200: Page[TriggerState]}, NO_TRIGGERS),
    RestOperation("POST", "/agents/{name}/resume", automation.resume_triggers, {200: Page[TriggerState]}),
    SignedOperation(
        "POST", "/agents/{name}/webhooks/{id}", automation.receive_webhook, {202: Fired, 200: WebhookChallenge}
    ),
    RestOperation("GET", "/runs", runs.list_runs, {200: Page[runs.ListedRun]}),
    RestOperation("GET", "/runs/{id}", runs.get_run, {200: runs.RunView}),
    RestOperation("GET", "/runs/{id}/context", runs.get_context, {200: Trace}, "The run is queued or running."),
    RestOperation("GET", "/runs/{id}/events", runs.stream_events, {200: EventStream, 204: None}),
    RestOperation("POST", "/runs/{id}/steer", runs.steer_run, {202: runs.RunView}, NOT_STEERABLE),
    RestOperation("POST", "/runs/{id}/cancel", runs.cancel_run, RUN),
    RestOperation("GET", "/runs/{id}/timeline", debugger.get_timeline, {200: debugger.Timeline}),
    RestOperation("GET", "/runs/{id}/requests/{request_id}", debugger.get_model_request, {200: ModelExchange}),
    RestOperation("GET", "/runs/{id}/checkpoints", debugger.list_checkpoints, {200: Page[Checkpoint]}),
    RestOperation("GET", "/runs/{id}/breakpoints", debugger.get_breakpoints, {200: debugger.BreakpointsView}),
    RestOperation("PUT", "/runs/{id}/breakpoints", debugger.set_breakpoints, {200: debugger.BreakpointsView}, ENDED),
    RestOperation("PATCH", "/runs/{id}/state", debugger.edit_state, {200: Checkpoint}, NOT_PAUSED),
    RestOperation("POST", "/runs/{id}/continue", debugger.continue_run, RUN, NOT_PAUSED),
    RestOperation("POST", "/runs/{id}/rerun", debugger.rerun, RUN, "The run cannot be repeated from this checkpoint."),
    RestOperation("GET", "/approvals", approvals.list_approvals, {200: Page[runs.ApprovalView]}),
    RestOperation("GET", "/approvals/{id}", approvals.get_approval, {200: runs.ApprovalView}),
    RestOperation("POST", "/approvals/{id}/approve", approvals.approve, ANSWERED, CLOSED),
    RestOperation("POST", "/approvals/{id}/reject", approvals.reject, ANSWERED, CLOSED),
    RestOperation("GET", "/interrupts", approvals.list_interrupts, {200: Page[Interrupt]}),
    RestOperation("GET", "/interrupts/events", runs.stream_interrupts, {200: EventStream}),
    RestOperation("GET", "/interrupts/{id}", approvals.get_interrupt, {200: Interrupt}),
    RestOperation("POST", "/interrupts/{id}/answer", approvals.answer_interrupt, ANSWERED, CLOSED),
    RestOperation("GET", "/grants", approvals.list_all_grants, {200: Page[SessionGrant]}),
    RestOperation("GET", "/usage", usage.get_usage, {200: Page[UsageTotals]}),
    RestOperation("GET", "/budgets", usage.list_budgets, {200: Page[BudgetStatus]}),
    RestOperation("POST", "/feedback", feedback.give_feedback, {201: Feedback, 200: Feedback}),
    RestOperation("GET", "/feedback", feedback.list_feedback, {200: Page[Feedback]}),
    RestOperation("GET", "/feedback/totals", feedback.total_feedback, {200: Page[FeedbackTotals]}),
    RestOperation("GET", "/feedback/export", feedback.export_feedback, {200: JsonLines}),
    RestOperation("GET", "/feedback/{id}", feedback.get_feedback, {200: Feedback}),
    RestOperation("DELETE", "/feedback/{id}", feedback.delete_feedback, {204: None}),
    RestOperation("POST", "/sessions", sessions.create_session, {201: sessions.SessionView}, ALIAS_TAKEN),
    RestOperation("GET", "/sessions", sessions.list_sessions, {200: Page[sessions.SessionView]}),
    RestOperation("GET", "/sessions/{id}", sessions.get_session, {200: sessions.SessionView}),
    RestOperation("PATCH", "/sessions/{id}", sessions.update_session, {200: sessions.SessionView}),
    RestOperation("DELETE", "/sessions/{id}", sessions.delete_session, {204: None}, CHILD),
    RestOperation("GET", "/sessions/{id}/messages", sessions.list_messages, {200: Page[Message]}),
    RestOperation("DELETE", "/sessions/{id}/messages", sessions.clear_messages, {204: None}, BUSY),
    RestOperation("GET", "/sessions/{id}/events", runs.stream_session, {200: EventStream}),
    RestOperation("GET", "/sessions/{id}/summary", sessions.get_summary, {200: sessions.SessionSummary}),
    RestOperation("GET", "/sessions/{id}/grants", approvals.list_grants, {200: Page[Grant]}),
    RestOperation("DELETE", "/sessions/{id}/grants/{grant_id}", approvals.revoke_grant, {204: None}),
    RestOperation("POST", "/sessions/{id}/fork", sessions.fork_session, {201: sessions.SessionView}, ALIAS_TAKEN),
    RestOperation("GET", "/sessions/{id}/lineage", sessions.get_lineage, {200: sessions.SessionLineage}),
    RestOperation("POST", "/agents", agents.create_agent, {201: SavedAgent}, NAME_TAKEN_OR_FULL),
    RestOperation("PUT", "/agents/{name}", agents.replace_agent, {200: SavedAgent}, UNCHANGEABLE),
    RestOperation("PATCH", "/agents/{name}", agents.set_agent_status, {200: SavedAgent}, UNCHANGEABLE),
    RestOperation("DELETE", "/agents/{name}", agents.delete_agent, {204: None}, UNCHANGEABLE),
    RestOperation("GET", "/agents/{name}/definition", agents.get_definition, {200: SavedAgent}, NOT_STORED),
    RestOperation("POST", "/agent-builder/parse", agents.parse_description, {200: Draft}, asks_model=True),
    RestOperation("GET", "/agent-builder/models", agents.list_models, {200: Page[str]}),
    RestOperation("GET", "/agent-builder/schedule", agents.explain_schedule, {200: agents.ScheduleMeaning}),
    RestOperation("POST", "/keys", accounts.create_key, {201: IssuedKey}, "The server accepts no stored keys."),
    RestOperation("GET", "/keys", accounts.list_keys, {200: Page[ApiKey]}),
    RestOperation("DELETE", "/keys/{id}", accounts.revoke_key, {204: None}),
    RestOperation("GET", "/audit", accounts.list_audit, {200: Page[AuditEntry]}),
    RestOperation("GET", "/users/{name}/export", accounts.export_user, {200: dict[str, list[dict[str, Any]]]}),
    RestOperation("DELETE", "/users/{name}", accounts.erase_user, {204: None}),
    RestOperation("GET", "/knowledge", knowledge.list_knowledge_bases, {200: Page[KnowledgeBaseState]}),
    RestOperation("GET", "/knowledge/{name}", knowledge.get_knowledge_base, {200: KnowledgeBaseState}),
    RestOperation("GET", "/knowledge/{name}/files", knowledge.list_knowledge_files, {200: Page[KnowledgeFile]}),
    RestOperation("GET", "/knowledge/{name}/search", knowledge.search_knowledge_base, {200: knowledge.FoundPassages}),
    RestOperation("GET", "/memories", memories.list_memories, {200: Page[UserMemory]}),
    RestOperation("DELETE", "/memories/{id}", memories.delete_memory, {204: None}),
    RestOperation(
        "GET", "/connected-accounts", connected_accounts.list_connected_accounts, {200: Page[ConnectedAccount]}
    ),
    RestOperation("DELETE", "/connected-accounts/{id}", connected_accounts.disconnect_account, {204: None}),
    RestOperation("GET", "/tools", agents.list_tools, {200: Page[CatalogueEntry]}),
)
