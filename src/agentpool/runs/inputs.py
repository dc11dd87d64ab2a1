"""What a request gives its node. The model sees each message once, and the session holds it once.

Slash commands: the manifest's prompts by name, and `/compact`.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

from agentpool.agents.agent import Agent
from agentpool.agents.memory import Compactor
from agentpool.errors import InvalidRequest, RunError
from agentpool.ids import new_id
from agentpool.manifest.prompts import CommandConfig
from agentpool.messages import ChatMessage, Message, Text
from agentpool.nodes.node import AnyNode, HostContext, with_parts
from agentpool.requests import Caller, RunRequest


def with_version(node: AnyNode, request: RunRequest) -> RunRequest:
    """Put the prompt version that the request or its connection names into its options, or refuse it."""
    if (name := request.options.prompt_version or request.caller.prompt_version) is None or node.kind == "compaction":
        return request
    if name not in (names := node.prompt_versions.by_name if node.prompt_versions else ()):
        raise InvalidRequest(f"{node.name} has no prompt version {name!r}. Available: {', '.join(names) or 'none'}.")
    caller = replace(request.caller, prompt_version=None)
    return replace(request, caller=caller, options=replace(request.options, prompt_version=name))


def check(node: AnyNode, request: RunRequest) -> None:
    """Refuse an input that does not fit before it is stored."""
    if request.prompt or not any(message.results for message in request.latest):
        new = request.messages[-1:] if request.resent else request.messages  # those before may have been refused
        try:
            node.contract.read_request(node.name, input_of(request, new).content)
        except RunError as error:
            raise InvalidRequest(str(error)) from None


def split(request: RunRequest, stored: Sequence[Message]) -> tuple[list[Message], list[Message]]:
    """Return the messages that precede the session, which only this run sees, and those that join it.

    Raises:
        RunError: The input holds the result of a call that is not open.
    """
    messages = list(request.messages)
    before: list[Message] = []
    if request.resent and stored:
        before, messages = _before_session(request, stored[0]), _unseen(request.latest, stored)
    elif request.resent and request.session is None:
        start = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
        before, messages = messages[:start], messages[start:]
    if any(message.results for message in request.latest):
        _check_results([*stored, *messages], len(messages))
    return before, messages


def input_of(request: RunRequest, new: Sequence[Message]) -> ChatMessage[Any]:
    """What the node is to answer. A resent message whose turn failed is history, unless nothing follows it."""
    said = [message for message in replace(request, messages=tuple(new)).latest if message.role == "user"]
    said = said or [message for message in request.latest if message.role == "user"][-1:]
    text = "\n\n".join(message.text for message in said)
    files = tuple(file for message in said for file in message.files)
    return ChatMessage(text if request.data is None else request.data, files=files)


def _before_session(request: RunRequest, first: Message) -> list[Message]:
    """A session that a client took up in the middle of a conversation lacks the beginning."""
    earlier = request.messages[: -len(request.latest)]
    return list(earlier[: next((index for index, message in enumerate(earlier) if _same(message, first)), 0)])


def _unseen(latest: Sequence[Message], stored: Sequence[Message]) -> list[Message]:
    """Leave out what the session took in an earlier try, which failed or was cancelled."""
    known = {message.id: message for message in stored}
    # A message that was edited under its old id is a new one.
    latest = [m if _same(m, known.get(m.id, m)) else replace(m, id=new_id("msg")) for m in latest]
    unanswered = list(takewhile(lambda message: not _is_answer(message), reversed(stored)))
    unseen = [m for m in latest if m.id not in known and not any(_same(m, earlier) for earlier in unanswered)]
    if unseen or (stored[-1].role != "assistant" or stored[-1].status == "failed"):
        return unseen
    return [replace(latest[-1], id=new_id("msg"))]  # asked again after an answer: a turn of its own


def _is_answer(message: Message) -> bool:
    return message.role == "assistant" and message.status == "complete" and not message.calls


def _same(one: Message, other: Message) -> bool:
    if one.role == "tool":
        return [result.call_id for result in one.results] == [result.call_id for result in other.results]
    return (one.role, one.text, one.files) == (other.role, other.text, other.files)


def _check_results(messages: Sequence[Message], new: int) -> None:
    open_calls: set[str] = set()
    for index, message in enumerate(messages):
        if message.role == "assistant" and message.status != "failed":
            open_calls = {call.id for call in message.calls}
        for result in message.results:
            if result.call_id not in open_calls and index >= len(messages) - new:
                raise RunError(f"No call with the id {result.call_id!r} is waiting for a result.", "invalid_input")
            open_calls.discard(result.call_id)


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
