"""Define agents and teams once, in YAML, and reach them from any client.

The names in `__all__` are the public API. They are imported on first use, so that reading a manifest or showing a
command's help does not load the agent runtime.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agentpool import events
    from agentpool.class_agents import GraphAgent
    from agentpool.errors import (
        AgentPoolError,
        Conflict,
        InvalidRequest,
        ManifestError,
        NotFound,
        RunError,
        Unavailable,
    )
    from agentpool.interrupts import AnswerNeeded
    from agentpool.messages import ChatMessage, File, TeamRun
    from agentpool.nodes.agent import Agent
    from agentpool.nodes.context import AgentContext
    from agentpool.nodes.external.python.context import FunctionContext
    from agentpool.nodes.graphs.builder import GraphBuilder
    from agentpool.nodes.graphs.plan import sketch
    from agentpool.nodes.graphs.step_context import StepContext
    from agentpool.nodes.middleware import Middleware, MiddlewareContext, Refused
    from agentpool.nodes.node import MessageNode
    from agentpool.nodes.turn import Turn
    from agentpool.pool import AgentPool
    from agentpool.requests import Caller

__all__ = [
    "Agent",
    "AgentContext",
    "AgentPool",
    "AgentPoolError",
    "AnswerNeeded",
    "Caller",
    "ChatMessage",
    "Conflict",
    "File",
    "FunctionContext",
    "GraphAgent",
    "GraphBuilder",
    "InvalidRequest",
    "ManifestError",
    "MessageNode",
    "Middleware",
    "MiddlewareContext",
    "NotFound",
    "Refused",
    "RunError",
    "StepContext",
    "TeamRun",
    "Turn",
    "Unavailable",
    "events",
    "sketch",
]

_HOMES = {
    "Agent": "nodes.agent",
    "AgentContext": "nodes.context",
    "AgentPool": "pool",
    "AgentPoolError": "errors",
    "AnswerNeeded": "interrupts",
    "Caller": "requests",
    "ChatMessage": "messages",
    "Conflict": "errors",
    "File": "messages",
    "FunctionContext": "nodes.external.python.context",
    "GraphAgent": "class_agents",
    "GraphBuilder": "nodes.graphs.builder",
    "InvalidRequest": "errors",
    "ManifestError": "errors",
    "MessageNode": "nodes.node",
    "Middleware": "nodes.middleware",
    "MiddlewareContext": "nodes.middleware",
    "NotFound": "errors",
    "Refused": "nodes.middleware",
    "RunError": "errors",
    "StepContext": "nodes.graphs.step_context",
    "TeamRun": "messages",
    "Turn": "nodes.turn",
    "Unavailable": "errors",
    "sketch": "nodes.graphs.plan",
}


def __getattr__(name: str) -> Any:
    if name == "events":
        return import_module("agentpool.events")
    if name not in _HOMES:
        raise AttributeError(f"module 'agentpool' has no attribute {name!r}")
    return getattr(import_module(f"agentpool.{_HOMES[name]}"), name)
