"""Define agents and teams once, in YAML, and reach them from any client.

The names in `__all__` are the public API. They are imported on first use, so that reading a manifest or showing a
command's help does not load the agent runtime.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agentpool import events
    from agentpool.adapters.python.function import FunctionContext
    from agentpool.agents.agent import Agent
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
    from agentpool.graphs.builder import GraphBuilder
    from agentpool.graphs.class_graph import StepContext
    from agentpool.interrupts import AnswerNeeded
    from agentpool.messages import ChatMessage, File, TeamRun
    from agentpool.nodes.contexts import AgentContext, MiddlewareContext
    from agentpool.nodes.hooks import Middleware, Refused
    from agentpool.nodes.node import MessageNode, Turn
    from agentpool.nodes.plan import sketch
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

_MODULES = {
    "Agent": "agents.agent",
    "AgentContext": "nodes.contexts",
    "AgentPool": "pool",
    "AgentPoolError": "errors",
    "AnswerNeeded": "interrupts",
    "Caller": "requests",
    "ChatMessage": "messages",
    "Conflict": "errors",
    "File": "messages",
    "FunctionContext": "adapters.python.function",
    "GraphAgent": "class_agents",
    "GraphBuilder": "graphs.builder",
    "InvalidRequest": "errors",
    "ManifestError": "errors",
    "MessageNode": "nodes.node",
    "Middleware": "nodes.hooks",
    "MiddlewareContext": "nodes.contexts",
    "NotFound": "errors",
    "Refused": "nodes.hooks",
    "RunError": "errors",
    "StepContext": "graphs.class_graph",
    "TeamRun": "messages",
    "Turn": "nodes.node",
    "Unavailable": "errors",
    "sketch": "nodes.plan",
}


def __getattr__(name: str) -> Any:
    if name == "events":
        return import_module("agentpool.events")
    if name not in _MODULES:
        raise AttributeError(f"module 'agentpool' has no attribute {name!r}")
    return getattr(import_module(f"agentpool.{_MODULES[name]}"), name)
