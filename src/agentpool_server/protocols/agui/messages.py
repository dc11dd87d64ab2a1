"""Our messages as AG-UI's. A message has the same id whether it is streamed or reloaded.

The content of users' and tools' messages, in both directions.

AG-UI's models as JSON and as frames.
"""

from __future__ import annotations

import base64
from collections.abc import Iterator, Sequence
from typing import Any

from ag_ui import core as ag
from pydantic import BaseModel

from agentpool.errors import InvalidRequest
from agentpool.messages import File, Message, Reasoning, Text, ToolResult, as_text
from agentpool_server.shared.inputs import decoded, read_image, read_url
from agentpool_server.shared.streams import frame

Content = str | list[ag.ContentPart]
Media = ag.ImagePart | ag.AudioPart | ag.VideoPart | ag.DocumentPart

_MEDIA = {"image": ag.ImagePart, "audio": ag.AudioPart, "video": ag.VideoPart}


def read_content(message: ag.UserMessage | ag.ToolMessage) -> list[Text | File]:
    """Raises `InvalidRequest` for a file that cannot be used."""
    if isinstance(message.content, str):
        return [Text(message.content)]
    try:
        return [Text(part.text) if isinstance(part, ag.TextPart) else _read_file(part) for part in message.content]
    except ValueError as error:
        raise InvalidRequest(f"A file in the message {message.id!r} cannot be used. {error}.") from None


def write_content(parts: Sequence[Text | File]) -> Content:
    if len(parts) == 1 and isinstance(parts[0], Text):
        return parts[0].text
    return [ag.TextPart(text=part.text) if isinstance(part, Text) else _write_file(part) for part in parts]


def _read_file(part: Media) -> File:
    match part.metadata:
        case {"filename": str(name)}:
            pass
        case _:
            name = None
    source = part.source
    if isinstance(source, ag.FileSource):
        raise ValueError("This server stores no uploads, so send it as data or by its URL")
    if isinstance(source, ag.DataSource):
        return File(source.mime_type, decoded(source.value), name=name)
    return (read_image if part.type == "image" else read_url)(source.value, media_type=source.mime_type, name=name)


def _write_file(file: File) -> Media:
    if file.url:
        source = ag.UrlSource(value=file.url, mime_type=file.media_type)
    else:
        source = ag.DataSource(value=base64.b64encode(file.data or b"").decode(), mime_type=file.media_type)
    metadata: Any = {"filename": file.name} if file.name else None
    return _MEDIA.get(file.media_type.partition("/")[0], ag.DocumentPart)(source=source, metadata=metadata)


def reasoning_id(message_id: str) -> str:
    """In AG-UI, reasoning is a message of its own."""
    return f"{message_id}-reasoning"


def write_call(call_id: str, name: str, arguments: dict[str, Any]) -> ag.ToolCall:
    return ag.ToolCall(id=call_id, function=ag.FunctionCall(name=name, arguments=as_text(arguments)))


def write_result(message_id: str, result: ToolResult, subagent: str | None) -> ag.ToolMessage:
    return ag.ToolMessage(
        id=message_id,
        tool_call_id=result.call_id,
        content=write_content([Text(as_text(result.content)), *result.files]),
        subagent_run_id=subagent,
        metadata=None if result.outcome == "success" else {"outcome": result.outcome},
    )


def write_message(message: Message, subagent: str | None) -> Iterator[ag.Message]:
    if message.role == "user":
        content = write_content([part for part in message.parts if isinstance(part, Text | File)])
        yield ag.UserMessage(id=message.id, content=content)
    elif message.role == "assistant":
        if reasoning := "".join(part.text for part in message.parts if isinstance(part, Reasoning)):
            yield ag.ReasoningMessage(id=reasoning_id(message.id), content=reasoning, subagent_run_id=subagent)
        if message.text or message.calls:
            yield ag.AssistantMessage(
                id=message.id,
                content=message.text or None,
                tool_calls=[write_call(call.id, call.name, call.arguments) for call in message.calls] or None,
                subagent_run_id=subagent,
                metadata=None if message.status == "complete" else {"status": message.status},
            )
    for index, result in enumerate(message.results):
        yield write_result(f"{message.id}-{index}" if index else message.id, result, subagent)


def dump(model: BaseModel) -> dict[str, Any]:
    """The models themselves leave out optional fields that have no value, which clients refuse as nulls."""
    return model.model_dump(mode="json", by_alias=True)


def frames(*events: ag.BaseEvent) -> bytes:
    return b"".join(frame(dump(event)) for event in events)


def write_state(state: Any) -> Any:
    """Clients know no state as an empty object."""
    return {} if state is None else state


def run_started(asked: ag.RunAgentInput) -> ag.RunStartedEvent:
    return ag.RunStartedEvent(
        thread_id=asked.thread_id,
        run_id=asked.run_id,
        parent_run_id=asked.parent_run_id,
        protocol_version=ag.PROTOCOL_VERSION,
    )
