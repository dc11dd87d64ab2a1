"""Prepares a request for its node: slash commands, the prompt version, linked files, and the input."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from agentpool.agents.agent import Agent
from agentpool.agents.attachments import file_note
from agentpool.agents.memory import Compactor
from agentpool.errors import InvalidRequest, RunError
from agentpool.json_limits import check_message_count
from agentpool.manifest.prompts import CommandConfig
from agentpool.manifest.settings import ServerConfig
from agentpool.messages import ChatMessage, File, Message, Part, Text, ToolResult, as_text
from agentpool.nodes.node import AnyNode, HostContext, with_parts
from agentpool.requests import Caller, RunRequest
from agentpool.urls import UrlScreen, screen_files

ARGUMENTS = "{arguments}"


class SlashCommand(NamedTuple):
    name: str
    description: str
    takes_arguments: bool


def available_commands(host: HostContext, caller: Caller) -> list[SlashCommand]:
    """The manifest's commands that this caller may use, and `/compact`."""
    commands = {"compact": SlashCommand("compact", "Go on from a summary of this session", False)}
    for name, config in _manifest_commands(host, caller).items():
        commands[name] = SlashCommand(name, config.description or config.content[:80], True)
    return list(commands.values())


def expand_command(host: HostContext, request: RunRequest) -> tuple[RunRequest, AnyNode | None]:
    """Expand the slash command that starts the request's last message. Other text, such as `/etc`, stays as it is.

    Returns the request to run, and its node if that is not a registered one.
    """
    *earlier, last = request.messages
    first, *rest = last.parts or (None,)
    if not (isinstance(first, Text) and (typed := re.fullmatch(r"\s*/(\S+)\s*(.*)", first.text, re.DOTALL))):
        return request, None
    name, arguments = typed.groups()
    if command := _manifest_commands(host, request.caller).get(name):
        template = command.content if ARGUMENTS in command.content else f"{command.content}\n\n{ARGUMENTS}"
        parts = (Text(template.replace(ARGUMENTS, arguments).strip()), *filter(None, rest))
        messages: tuple[Message, ...] = (*earlier, replace(last, parts=parts))
        return replace(request, node=command.agent or request.node, messages=messages), None
    if name != "compact":
        return request, None
    nodes = with_parts([host.nodes_for(request.caller)[request.node], *host.registry.values()])
    if not (model := next((node.model for node in nodes if isinstance(node, Agent)), None)):
        raise InvalidRequest("Compacting takes a model, and no agent of this pool has one.")
    return replace(request, detached=False, steerable=False), Compactor(request.node, model)


def with_prompt_version(node: AnyNode, request: RunRequest) -> RunRequest:
    """Move the prompt version that the request or its connection names into the options. Raises `InvalidRequest`."""
    if (name := request.options.prompt_version or request.caller.prompt_version) is None or node.kind == "compaction":
        return request
    if name not in (names := node.prompt_versions.by_name if node.prompt_versions else ()):
        raise InvalidRequest(f"{node.name} has no prompt version {name!r}. Available: {', '.join(names) or 'none'}.")
    caller = replace(request.caller, prompt_version=None)
    return replace(request, caller=caller, options=replace(request.options, prompt_version=name))


def check_size(server: ServerConfig, node: AnyNode, request: RunRequest) -> None:
    """Raises `InvalidRequest` if there are too many messages, or too many values in text that the node will parse."""
    check_message_count(len(request.messages), server.max_messages)
    if node.contract.request:
        server.json_meter().check(input_of(request, request.messages).text.lstrip().encode())


async def with_screened_files(server: ServerConfig, request: RunRequest) -> RunRequest:
    """Check the request's links, and fetch the new ones. Raises `InvalidRequest`.

    A client that resends its history also resends a message that was refused for a link. So that the conversation can
    go on, the links of unanswered messages then give way to notes.
    """
    messages, screen = request.messages, UrlScreen(server.allow_private_urls)
    new = len(request.latest if request.resent else messages)
    try:
        return replace(request, messages=await screen_files(messages, new, screen, server.max_body_size))
    except InvalidRequest:
        noted = _without_unanswered_links(messages)
        if noted == messages or not (request.resent or (request.referable and request.session is None)):
            raise
    return replace(request, messages=await screen_files(noted, new, screen, server.max_body_size))


def check_contract(node: AnyNode, request: RunRequest) -> None:
    """Raises `InvalidRequest` if the input does not fit the node's request model, so that no run is stored."""
    if request.prompt or not any(message.results for message in request.latest):
        new = request.messages[-1:] if request.resent else request.messages  # earlier ones may have been refused
        try:
            node.contract.read_request(node.name, input_of(request, new).content)
        except RunError as error:
            raise InvalidRequest(str(error)) from None


def input_of(request: RunRequest, new: Sequence[Message]) -> ChatMessage[Any]:
    """The node's input. A resent message whose turn failed counts as history, unless no new message follows it."""
    sent = [message for message in replace(request, messages=tuple(new)).latest if message.role == "user"]
    sent = sent or [message for message in request.latest if message.role == "user"][-1:]
    text = "\n\n".join(message.text for message in sent)
    files = tuple(file for message in sent for file in message.files)
    return ChatMessage(text if request.data is None else request.data, files=files)


def _without_unanswered_links(messages: Sequence[Message]) -> tuple[Message, ...]:
    """Replace the links in each user's message or tool's result that a user's message follows in place of a reply."""
    noted: list[Message] = []
    is_unanswered = False
    for message in reversed(messages):
        was_refused = is_unanswered and message.role != "assistant"
        noted.append(replace(message, parts=tuple(map(_without_links, message.parts))) if was_refused else message)
        if message.role != "tool":  # some chat UIs keep an empty reply for a turn that failed
            is_unanswered = message.role == "user" or not message.parts
    return tuple(reversed(noted))


def _without_links(part: Part) -> Part:
    reason = "a link in this message could not be used"
    if isinstance(part, ToolResult) and (notes := [file_note(file, reason) for file in part.files if file.url]):
        content = "\n\n".join(filter(None, [as_text(part.content), *notes]))
        return replace(part, content=content, files=tuple(file for file in part.files if not file.url))
    return Text(file_note(part, reason)) if isinstance(part, File) and part.url else part


def _manifest_commands(host: HostContext, caller: Caller) -> dict[str, CommandConfig]:
    """The manifest's commands, without those that run a node which the caller may not use."""
    nodes = host.nodes_for(caller)
    return {name: c for name, c in host.manifest.commands.items() if c.agent is None or c.agent in nodes}
