"""Answers what a client asks on its own behalf, such as a title for the chat, without any effect."""

from __future__ import annotations

from typing import Any

from agentpool.errors import InvalidRequest
from agentpool.nodes.agent import Agent
from agentpool.nodes.node import AnyNode, with_parts


class AuxiliaryAgent(Agent[str]):
    """A node's model, prompt, limits and middleware, without its tools, members, delegates or connections.

    Raises:
        InvalidRequest: Neither the node nor any of its members has a model.
    """

    def __init__(self, node: AnyNode) -> None:
        source = _first_agent(node)
        super().__init__(
            node.name,
            model=source.model,
            system_prompt=source.system_prompt,
            prompt_versions=node.prompt_versions,
            usage_limits=source._usage_limits,
        )
        self.middleware = node.middleware if source is node else (*node.middleware, *source.middleware)


def _first_agent(node: AnyNode) -> Agent[Any]:
    for part in with_parts([node]):
        if isinstance(part, Agent):
            return part
    raise InvalidRequest(
        f"This is a client's request for a title or suggestions, which must run without tools. {node.name} has no "
        "model of its own for that. In the client, choose another model for such tasks."
    )
