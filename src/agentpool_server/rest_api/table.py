"""Every route. Both the validation of requests and the OpenAPI document come from here.

The routes that agents' folders bring in their `api.py`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, cast

from starlette.requests import HTTPConnection
from starlette.routing import BaseRoute, Match, Mount, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from agentpool.interrupts import Interrupt
from agentpool.manifest import Manifest
from agentpool.messages import Message
from agentpool.records import Page
from agentpool.service import (
    CatalogueEntry,
    Checkpoint,
    Draft,
    Execution,
    Feedback,
    FeedbackTotals,
    Fired,
    PoolService,
    SavedAgent,
    Statistics,
    Trace,
    TriggerState,
    WebhookChallenge,
    import_from_agent_folder,
    mistake_in,
    route_caller,
)
from agentpool_server.rest_api import agents, automation, debugger, feedback, runs, sessions, stored_agents, views
from agentpool_server.rest_api import agents as prompts
from agentpool_server.rest_api import agents as setup
from agentpool_server.rest_api import agents as snippets
from agentpool_server.rest_api import runs as approvals
from agentpool_server.rest_api import runs as feeds
from agentpool_server.rest_api.automation import SignedOperation
from agentpool_server.rest_api.operations import PREFIX, JsonLines, RestOperation
from agentpool_server.shared.streams import EventStream
from agentpool_server.shared.web import TrailingSlashMiddleware, caller_of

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
    RestOperation("GET", "/me", setup.get_me, {200: setup.Me}),
    RestOperation("GET", "/agents", agents.list_agents, {200: Page[views.ListedAgent]}),
    RestOperation("GET", "/agents/{name}", agents.get_agent, {200: views.ListedAgent}),
    RestOperation("GET", "/agents/{name}/card", agents.get_card, {200: views.AgentCard}),
    RestOperation("GET", "/agents/{name}/config", setup.get_config, {200: setup.AgentSettings}),
    RestOperation("GET", "/agents/{name}/snippets", snippets.list_snippets, {200: Page[snippets.Snippet]}),
    RestOperation("GET", "/agents/{name}/health", agents.get_health, {200: views.AgentHealth}),
    RestOperation("GET", "/agents/{name}/graph", agents.get_graph, {200: views.AgentGraph}),
    RestOperation("GET", "/agents/{name}/prompts", prompts.list_prompts, {200: Page[prompts.PromptView]}),
    RestOperation("POST", "/agents/{name}/invoke", runs.invoke, INVOKED, KEY_REUSED),
    RestOperation("POST", "/agents/{name}/invoke/stream", runs.invoke_stream, {200: EventStream}, KEY_REUSED),
    RestOperation("GET", "/agents/{name}/executions", automation.list_executions, {200: Page[Execution]}),
    RestOperation("GET", "/agents/{name}/statistics", automation.get_statistics, {200: Statistics}),
    RestOperation("POST", "/agents/{name}/trigger", automation.trigger_agent, RUN, KEY_REUSED),
    RestOperation("GET", "/agents/{name}/triggers", automation.list_triggers, {200: Page[TriggerState]}),
    RestOperation("POST", "/agents/{name}/pause", automation.pause_triggers, {200: Page[TriggerState]}, NO_TRIGGERS),
    RestOperation("POST", "/agents/{name}/resume", automation.resume_triggers, {200: Page[TriggerState]}),
    SignedOperation(
        "POST", "/agents/{name}/webhooks/{id}", automation.receive_webhook, {202: Fired, 200: WebhookChallenge}
    ),
    RestOperation("GET", "/runs", runs.list_runs, {200: Page[views.ListedRun]}),
    RestOperation("GET", "/runs/{id}", runs.get_run, {200: views.RunView}),
    RestOperation("GET", "/runs/{id}/context", runs.get_context, {200: Trace}, "The run is queued or running."),
    RestOperation("GET", "/runs/{id}/events", runs.stream_events, {200: EventStream, 204: None}),
    RestOperation("POST", "/runs/{id}/cancel", runs.cancel_run, RUN),
    RestOperation("GET", "/runs/{id}/timeline", debugger.get_timeline, {200: debugger.Timeline}),
    RestOperation("GET", "/runs/{id}/checkpoints", debugger.list_checkpoints, {200: Page[Checkpoint]}),
    RestOperation("GET", "/runs/{id}/breakpoints", debugger.get_breakpoints, {200: debugger.BreakpointsView}),
    RestOperation("PUT", "/runs/{id}/breakpoints", debugger.set_breakpoints, {200: debugger.BreakpointsView}, AT_WORK),
    RestOperation("PATCH", "/runs/{id}/state", debugger.edit_state, {200: Checkpoint}, NOT_PAUSED),
    RestOperation("POST", "/runs/{id}/continue", debugger.continue_run, RUN, NOT_PAUSED),
    RestOperation("POST", "/runs/{id}/rerun", debugger.rerun, RUN, "The run cannot be taken up at this checkpoint."),
    RestOperation("GET", "/approvals", approvals.list_approvals, {200: Page[Interrupt]}),
    RestOperation("GET", "/approvals/{id}", approvals.get_approval, {200: Interrupt}),
    RestOperation("POST", "/approvals/{id}/approve", approvals.approve, ANSWERED, CLOSED),
    RestOperation("POST", "/approvals/{id}/reject", approvals.reject, ANSWERED, CLOSED),
    RestOperation("GET", "/interrupts", approvals.list_interrupts, {200: Page[Interrupt]}),
    RestOperation("GET", "/interrupts/events", feeds.stream_interrupts, {200: EventStream}),
    RestOperation("POST", "/interrupts/{id}/answer", approvals.answer_interrupt, ANSWERED, CLOSED),
    RestOperation("POST", "/feedback", feedback.give_feedback, {201: Feedback, 200: Feedback}),
    RestOperation("GET", "/feedback", feedback.list_feedback, {200: Page[Feedback]}),
    RestOperation("GET", "/feedback/totals", feedback.total_feedback, {200: Page[FeedbackTotals]}),
    RestOperation("GET", "/feedback/export", feedback.export_feedback, {200: JsonLines}),
    RestOperation("GET", "/feedback/{id}", feedback.get_feedback, {200: Feedback}),
    RestOperation("DELETE", "/feedback/{id}", feedback.delete_feedback, {204: None}),
    RestOperation("POST", "/sessions", sessions.create_session, {201: views.SessionView}, ALIAS_TAKEN),
    RestOperation("GET", "/sessions", sessions.list_sessions, {200: Page[views.SessionView]}),
    RestOperation("GET", "/sessions/{id}", sessions.get_session, {200: views.SessionView}),
    RestOperation("PATCH", "/sessions/{id}", sessions.update_session, {200: views.SessionView}),
    RestOperation("DELETE", "/sessions/{id}", sessions.delete_session, {204: None}, CHILD),
    RestOperation("GET", "/sessions/{id}/messages", sessions.list_messages, {200: Page[Message]}),
    RestOperation("DELETE", "/sessions/{id}/messages", sessions.clear_messages, {204: None}, BUSY),
    RestOperation("GET", "/sessions/{id}/events", feeds.stream_session, {200: EventStream}),
    RestOperation("GET", "/sessions/{id}/summary", sessions.get_summary, {200: views.SessionSummary}),
    RestOperation("POST", "/sessions/{id}/fork", sessions.fork_session, {201: views.SessionView}, ALIAS_TAKEN),
    RestOperation("GET", "/sessions/{id}/lineage", sessions.get_lineage, {200: views.SessionLineage}),
    RestOperation("POST", "/agents", stored_agents.create_agent, {201: SavedAgent}, NO_ROOM),
    RestOperation("PUT", "/agents/{name}", stored_agents.replace_agent, {200: SavedAgent}, UNCHANGEABLE),
    RestOperation("PATCH", "/agents/{name}", stored_agents.set_agent_status, {200: SavedAgent}, UNCHANGEABLE),
    RestOperation("DELETE", "/agents/{name}", stored_agents.delete_agent, {204: None}, UNCHANGEABLE),
    RestOperation("GET", "/agents/{name}/definition", stored_agents.get_definition, {200: SavedAgent}, NOT_STORED),
    RestOperation("POST", "/agent-builder/parse", stored_agents.parse_description, {200: Draft}, asks_model=True),
    RestOperation("GET", "/tools", stored_agents.list_tools, {200: Page[CatalogueEntry]}),
)

_BUILT_IN = {op.path.removeprefix("/agents/{name}") for op in OPERATIONS if op.path.startswith("/agents/{name}/")}


def own_routes(service: PoolService) -> Iterator[Mount]:
    """A mount under each such agent's path. Raises `ManifestError`."""
    for name in service.manifest.homes:
        if import_from_agent_folder(service.manifest, name, "api"):
            yield _Beside(f"{PREFIX}/agents/{name}", _knowing(service, name))


def _app_of(manifest: Manifest, name: str) -> ASGIApp:
    routes: Any = []
    if name in manifest.homes and (module := import_from_agent_folder(manifest, name, "api")):
        routes = getattr(module, "routes", None) or getattr(getattr(module, "router", None), "routes", None)
        if not isinstance(routes, list | tuple) or not all(isinstance(r, BaseRoute) for r in cast("list[Any]", routes)):
            raise mistake_in(module, "this defines no routes; set `routes` to a list of Starlette routes")
        routes = cast("list[BaseRoute]", routes)
        if taken := _BUILT_IN.intersection(getattr(route, "path", "").rstrip("/") for route in routes):
            raise mistake_in(module, f"every agent already has the route {min(taken)}; choose another path")
    return TrailingSlashMiddleware(Router(routes, redirect_slashes=False), routes)


class _Beside(Mount):
    """Leaves the built-in paths to the API, which can then tell a wrong method from a wrong path."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        match, child = super().matches(scope)
        built_in = match is Match.FULL and scope["path"].removeprefix(child["root_path"]).rstrip("/") in _BUILT_IN
        return (Match.NONE, {}) if built_in else (match, child)


def _knowing(service: PoolService, name: str) -> ASGIApp:
    manifest = service.manifest
    app = _app_of(manifest, name)

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        nonlocal manifest, app
        if manifest is not service.manifest:  # a reload may have imported the file anew
            manifest, app = service.manifest, _app_of(service.manifest, name)
        caller = caller_of(HTTPConnection(scope))
        state = {**scope.get("state", {}), "pool": service, "agent": service.nodes_for(caller)[name], "caller": caller}
        token = route_caller.set(caller)
        try:
            await app({**scope, "state": state}, receive, send)
        finally:
            route_caller.reset(token)

    return answer
