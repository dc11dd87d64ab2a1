"""Slash commands: the manifest's prompts by name, and `/compact`."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import NamedTuple

from agentpool.errors import InvalidRequest
from agentpool.manifest.prompts import CommandConfig
from agentpool.messages import Message, Text
from agentpool.nodes.agent import Agent
from agentpool.nodes.compaction import Compactor
from agentpool.nodes.host import HostContext
from agentpool.nodes.node import AnyNode, with_parts
from agentpool.requests import Caller, RunRequest

PLACEHOLDER = "{arguments}"


class SlashCommand(NamedTuple):
    name: str
    description: str
    takes_arguments: bool


def available(host: HostContext, caller: Caller) -> list[SlashCommand]:
    own = {name: SlashCommand(name, c.description or c.content[:80], True) for name, c in _own(host, caller).items()}
    return list({"compact": SlashCommand("compact", "Go on from a summary of this session", False), **own}.values())


def expand(host: HostContext, request: RunRequest) -> tuple[RunRequest, AnyNode | None]:
    """Carry out the command that starts the request's last message, if one does: a path such as `/etc` is none.

    Return the request to run, and the node for it if that is not a registered one.
    """
    *earlier, last = request.messages
    first, *rest = last.parts or (None,)
    if not (isinstance(first, Text) and (typed := re.fullmatch(r"\s*/(\S+)\s*(.*)", first.text, re.DOTALL))):
        return request, None
    name, arguments = typed.groups()
    if command := _own(host, request.caller).get(name):
        template = command.content if PLACEHOLDER in command.content else f"{command.content}\n\n{PLACEHOLDER}"
        parts = (Text(template.replace(PLACEHOLDER, arguments).strip()), *filter(None, rest))
        messages: tuple[Message, ...] = (*earlier, replace(last, parts=parts))
        return replace(request, node=command.agent or request.node, messages=messages), None
    if name != "compact":
        return request, None
    nodes = with_parts([host.nodes_for(request.caller)[request.node], *host.registry.values()])
    if not (model := next((node.model for node in nodes if isinstance(node, Agent)), None)):
        raise InvalidRequest("Compacting takes a model, and no agent of this pool has one.")
    return replace(request, detached=False), Compactor(request.node, model)


def _own(host: HostContext, caller: Caller) -> dict[str, CommandConfig]:
    """The manifest's commands, but for those that run a node which the caller may not use."""
    nodes = host.nodes_for(caller)
    return {name: c for name, c in host.manifest.commands.items() if c.agent is None or c.agent in nodes}
