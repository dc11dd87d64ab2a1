"""Every route. Both the validation of requests and the OpenAPI document come from here."""

from __future__ import annotations

from agentpool.automation.builder import Draft
from agentpool.automation.deliveries import WebhookChallenge
from agentpool.automation.executions import Execution, Statistics, TriggerState
from agentpool.automation.firings import Fired
from agentpool.automation.stored_agents import SavedAgent
from agentpool.debugger import Checkpoint
from agentpool.interrupts import Interrupt
from agentpool.messages import Message
from agentpool.runs.traces import Trace
from agentpool.store import Page
from agentpool.store.feedback import Feedback, FeedbackTotals
from agentpool.tools.catalogue import CatalogueEntry
from agentpool_server.rest_api import (
    agents,
    approvals,
    automation,
    debugger,
    feedback,
    feeds,
    prompts,
    runs,
    sessions,
    setup,
    snippets,
    stored_agents,
    views,
)
from agentpool_server.rest_api.automation import SignedOperation
from agentpool_server.rest_api.operations import JsonLines, Operation
from agentpool_server.sse import EventStream

RUN = {200: views.RunView, 202: views.RunView}
INVOKED = dict.fromkeys(RUN, views.RunView | views.RunWithContext)
ANSWERED = {**RUN, 204: None}
"""An approver is not shown someone else's run."""

KEY_REUSED = "The idempotency key was used for a different request."
NO_TRIGGERS = "The agent has no triggers."
CLOSED = "It was already answered, has expired, or its run has ended."
ALIAS_TAKEN = "The alias names another session."
CHILD = "The session belongs to a member or subagent."
BUSY = "The session has an unfinished run, or belongs to a member or subagent."
AT_WORK = "The run is at work or over."
NOT_PAUSED = "The run is not at a breakpoint."
NO_ROOM = "The name is taken, or the workspace is full."
NOT_STORED = "It is not a stored agent."
UNCHANGEABLE = "It is not a stored agent, or someone changed it at the same moment."

OPERATIONS = (
    Operation("GET", "/me", setup.get_me, {200: setup.Me}),
    Operation("GET", "/agents", agents.list_agents, {200: Page[views.ListedAgent]}),
    Operation("GET", "/agents/{name}", agents.get_agent, {200: views.ListedAgent}),
    Operation("GET", "/agents/{name}/card", agents.get_card, {200: views.AgentCard}),
    Operation("GET", "/agents/{name}/config", setup.get_config, {200: setup.AgentSettings}),
    Operation("GET", "/agents/{name}/snippets", snippets.list_snippets, {200: Page[snippets.Snippet]}),
    Operation("GET", "/agents/{name}/health", agents.get_health, {200: views.AgentHealth}),
    Operation("GET", "/agents/{name}/graph", agents.get_graph, {200: views.AgentGraph}),
    Operation("GET", "/agents/{name}/prompts", prompts.list_prompts, {200: Page[prompts.PromptView]}),
    Operation("POST", "/agents/{name}/invoke", runs.invoke, INVOKED, KEY_REUSED),
    Operation("POST", "/agents/{name}/invoke/stream", runs.invoke_stream, {200: EventStream}, KEY_REUSED),
    Operation("GET", "/agents/{name}/executions", automation.list_executions, {200: Page[Execution]}),
    Operation("GET", "/agents/{name}/statistics", automation.get_statistics, {200: Statistics}),
    Operation("POST", "/agents/{name}/trigger", automation.trigger_agent, RUN, KEY_REUSED),
    Operation("GET", "/agents/{name}/triggers", automation.list_triggers, {200: Page[TriggerState]}),
    Operation("POST", "/agents/{name}/pause", automation.pause_triggers, {200: Page[TriggerState]}, NO_TRIGGERS),
    Operation("POST", "/agents/{name}/resume", automation.resume_triggers, {200: Page[TriggerState]}),
    SignedOperation(
        "POST", "/agents/{name}/webhooks/{id}", automation.receive_webhook, {202: Fired, 200: WebhookChallenge}
    ),
    Operation("GET", "/runs", runs.list_runs, {200: Page[views.ListedRun]}),
    Operation("GET", "/runs/{id}", runs.get_run, {200: views.RunView}),
    Operation("GET", "/runs/{id}/context", runs.get_context, {200: Trace}, "The run is queued or running."),
    Operation("GET", "/runs/{id}/events", runs.stream_events, {200: EventStream, 204: None}),
    Operation("POST", "/runs/{id}/cancel", runs.cancel_run, RUN),
    Operation("GET", "/runs/{id}/timeline", debugger.get_timeline, {200: debugger.Timeline}),
    Operation("GET", "/runs/{id}/checkpoints", debugger.list_checkpoints, {200: Page[Checkpoint]}),
    Operation("GET", "/runs/{id}/breakpoints", debugger.get_breakpoints, {200: debugger.BreakpointsView}),
    Operation("PUT", "/runs/{id}/breakpoints", debugger.set_breakpoints, {200: debugger.BreakpointsView}, AT_WORK),
    Operation("PATCH", "/runs/{id}/state", debugger.edit_state, {200: Checkpoint}, NOT_PAUSED),
    Operation("POST", "/runs/{id}/continue", debugger.continue_run, RUN, NOT_PAUSED),
    Operation("POST", "/runs/{id}/rerun", debugger.rerun, RUN, "The run cannot be taken up at this checkpoint."),
    Operation("GET", "/approvals", approvals.list_approvals, {200: Page[Interrupt]}),
    Operation("GET", "/approvals/{id}", approvals.get_approval, {200: Interrupt}),
    Operation("POST", "/approvals/{id}/approve", approvals.approve, ANSWERED, CLOSED),
    Operation("POST", "/approvals/{id}/reject", approvals.reject, ANSWERED, CLOSED),
    Operation("GET", "/interrupts", approvals.list_interrupts, {200: Page[Interrupt]}),
    Operation("GET", "/interrupts/events", feeds.stream_interrupts, {200: EventStream}),
    Operation("POST", "/interrupts/{id}/answer", approvals.answer_interrupt, ANSWERED, CLOSED),
    Operation("POST", "/feedback", feedback.give_feedback, {201: Feedback, 200: Feedback}),
    Operation("GET", "/feedback", feedback.list_feedback, {200: Page[Feedback]}),
    Operation("GET", "/feedback/totals", feedback.total_feedback, {200: Page[FeedbackTotals]}),
    Operation("GET", "/feedback/export", feedback.export_feedback, {200: JsonLines}),
    Operation("GET", "/feedback/{id}", feedback.get_feedback, {200: Feedback}),
    Operation("DELETE", "/feedback/{id}", feedback.delete_feedback, {204: None}),
    Operation("POST", "/sessions", sessions.create_session, {201: views.SessionView}, ALIAS_TAKEN),
    Operation("GET", "/sessions", sessions.list_sessions, {200: Page[views.SessionView]}),
    Operation("GET", "/sessions/{id}", sessions.get_session, {200: views.SessionView}),
    Operation("PATCH", "/sessions/{id}", sessions.update_session, {200: views.SessionView}),
    Operation("DELETE", "/sessions/{id}", sessions.delete_session, {204: None}, CHILD),
    Operation("GET", "/sessions/{id}/messages", sessions.list_messages, {200: Page[Message]}),
    Operation("DELETE", "/sessions/{id}/messages", sessions.clear_messages, {204: None}, BUSY),
    Operation("GET", "/sessions/{id}/events", feeds.stream_session, {200: EventStream}),
    Operation("GET", "/sessions/{id}/summary", sessions.get_summary, {200: views.SessionSummary}),
    Operation("POST", "/sessions/{id}/fork", sessions.fork_session, {201: views.SessionView}, ALIAS_TAKEN),
    Operation("GET", "/sessions/{id}/lineage", sessions.get_lineage, {200: views.SessionLineage}),
    Operation("POST", "/agents", stored_agents.create_agent, {201: SavedAgent}, NO_ROOM),
    Operation("PUT", "/agents/{name}", stored_agents.replace_agent, {200: SavedAgent}, UNCHANGEABLE),
    Operation("PATCH", "/agents/{name}", stored_agents.set_agent_status, {200: SavedAgent}, UNCHANGEABLE),
    Operation("DELETE", "/agents/{name}", stored_agents.delete_agent, {204: None}, UNCHANGEABLE),
    Operation("GET", "/agents/{name}/definition", stored_agents.get_definition, {200: SavedAgent}, NOT_STORED),
    Operation("POST", "/agent-builder/parse", stored_agents.parse_description, {200: Draft}, asks_model=True),
    Operation("GET", "/tools", stored_agents.list_tools, {200: Page[CatalogueEntry]}),
)
