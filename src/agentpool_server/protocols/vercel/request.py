"""The body that `useChat` posts. Unknown fields and parts are ignored, since an application may add its own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictBool, model_validator
from pydantic.alias_generators import to_camel

from agentpool.interrupts import Answer
from agentpool.messages import File, Message, Text, ToolCall, as_text
from agentpool.requests import Caller, RunOptions, RunRequest
from agentpool_server.shared.inputs import (
    UNREADABLE_NOTE,
    ClientFunction,
    ResentConversation,
    ToolName,
    ToolSchema,
    file_from_url,
    image_from_url,
    parse_tool_arguments,
    select_tools,
)
from agentpool_server.shared.web import InvalidBody


class UiModel(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)


class UiApproval(UiModel):
    id: str
    approved: StrictBool | None = None
    reason: str | None = None


class UiPart(UiModel):
    """A part of any type, with the fields of all the types that are read."""

    type: str
    text: str | None = None
    url: str = ""
    media_type: str | None = None
    filename: str | None = None
    tool_call_id: str = ""
    tool_name: str | None = None
    state: str | None = None
    input: Any = None
    output: Any = None
    error_text: str | None = None
    provider_executed: bool | None = None
    approval: UiApproval | None = None

    @property
    def is_client_call(self) -> bool:
        return bool(self.tool_call_id) and not (self.provider_executed or self.approval)

    @property
    def call(self) -> ToolCall:
        name = self.tool_name or self.type.removeprefix("tool-")
        return ToolCall(self.tool_call_id, name, parse_tool_arguments(as_text(self.input or {})))

    @property
    def has_failed(self) -> bool:
        return self.state == "output-error"

    @property
    def result(self) -> str | None:
        if self.has_failed:
            return self.error_text or ""
        return as_text(self.output) if self.state == "output-available" else None

    def read_file(self) -> File:
        """Raises `ValueError`."""
        is_image = (self.media_type or "").startswith("image/")
        return (image_from_url if is_image else file_from_url)(self.url, media_type=self.media_type, name=self.filename)


class UiMessage(UiModel):
    id: str | None = None
    role: Literal["system", "user", "assistant"]
    parts: list[UiPart]

    @property
    def steps(self) -> list[list[UiPart]]:
        """The parts of each step. There is at least one."""
        steps: list[list[UiPart]] = [[]]
        for part in self.parts:
            if part.type != "step-start":
                steps[-1].append(part)
            elif steps[-1]:
                steps.append([])
        return steps

    @property
    def answers(self) -> dict[str, Answer]:
        """The user's verdicts that await their outcome. A part's `input` is ignored: the stored call is what runs."""
        approvals = (part.approval for part in self.parts if part.state == "approval-responded")
        return {a.id: Answer(approved=a.approved, note=a.reason) for a in approvals if a and a.approved is not None}


class UiTool(UiModel):
    description: str | None = None
    parameters: ToolSchema | None = None


class UiChatRequest(UiModel):
    id: Annotated[str, Field(min_length=1)] | None = None
    messages: list[UiMessage] = []
    message: UiMessage | None = None
    """In place of `messages`, from a client that sends only the last."""
    message_id: str | None = None
    system: str | None = None
    tools: dict[ToolName, UiTool] | None = None

    @model_validator(mode="after")
    def _check_messages(self) -> Self:
        if self.message and not self.messages:
            self.messages = [self.message]
        if not self.messages:
            raise ValueError("messages: Send at least one message")
        return self

    @property
    def continued(self) -> UiMessage | None:
        """The assistant's message to which the client will add the reply, after an approval or a call of its own."""
        named = (m for m in self.messages if m.id == self.message_id and m.role == "assistant" and m.answers)
        message = next(named, self.messages[-1])
        return message if message.role == "assistant" else None

    def run_request(self, node: str, caller: Caller) -> RunRequest:
        """Raises `InvalidBody` for a new file that cannot be read."""
        system = (_text_in(message.parts) for message in self.messages if message.role == "system")
        tools = (self.tools or {}).items()
        functions = (ClientFunction(name=n, description=t.description, parameters=t.parameters) for n, t in tools)
        options = RunOptions(
            instructions="\n\n".join(filter(None, [self.system, *system])) or None,
            client_tools=select_tools(functions, None)[0],
        )
        return RunRequest(
            node=node,
            messages=tuple(self._conversation()),
            caller=caller,
            session=self.id,
            resent=True,
            detached=True,  # so that a page that is reloaded can resume its reply
            catches_up=True,
            options=options,
            origin="vercel",
        )

    def _conversation(self) -> list[Message]:
        conversation = ResentConversation()
        for message in self.messages:
            if message.role == "user":
                conversation.add_user(_read_content(message, is_history=message is not self.messages[-1]), message.id)
            elif message.role == "assistant":
                for step in message.steps:
                    calls = [part for part in step if part.is_client_call]  # the session has the agent's own calls
                    conversation.add_response(_text_in(step), [part.call for part in calls])
                    for part in calls:
                        if (result := part.result) is not None:
                            conversation.add_result(part.tool_call_id, [Text(result)], failed=part.has_failed)
        return conversation.messages


def _text_in(parts: Sequence[UiPart]) -> str:
    return "\n\n".join(part.text for part in parts if part.type == "text" and part.text)


def _read_content(message: UiMessage, *, is_history: bool) -> Iterator[Text | File]:
    """In history an unreadable file becomes a note, since a client resends the message that was refused for it."""
    for part in message.parts:
        if part.type == "text" and part.text:
            yield Text(part.text)
        elif part.type == "file":
            try:
                yield part.read_file()
            except ValueError as error:
                if not is_history:
                    raise InvalidBody(f"A file in the message cannot be used. {error}.", "messages") from None
                yield Text(UNREADABLE_NOTE)
