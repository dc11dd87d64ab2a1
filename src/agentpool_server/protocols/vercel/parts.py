"""The pieces of a UI message that are the same in a stream and in a loaded history."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from agentpool.interrupts import Interrupt
from agentpool.messages import File, ToolResult
from agentpool.requests import Caller
from agentpool_server.shared.files import file_url
from agentpool_server.shared.inputs import data_url, guess_media_type
from agentpool_server.shared.text_approvals import describe_interrupt, split_by_answerer, waiting_notice

Fields = dict[str, Any]

UNFINISHED_CALL = "The run ended before this call had a result."


def split_wait(interrupts: Sequence[Interrupt], caller: Caller) -> tuple[list[Interrupt], str]:
    """The approvals to ask the caller for, and text about the rest: whom they wait for, or a question to answer."""
    own, others = split_by_answerer(interrupts, caller)
    approvals = [interrupt for interrupt in own if interrupt.kind in ("approval", "breakpoint")]
    texts = [waiting_notice(others)] if others else []
    if own and not approvals:
        texts.append(describe_interrupt(own[0]))
    return approvals, "\n\n".join(texts)


def call_fields(call_id: str, name: str, arguments: Fields, *, is_clients: bool = False) -> Fields:
    """`providerExecuted` keeps the SDK from passing one of the agent's own calls to `onToolCall`."""
    return {"toolCallId": call_id, "toolName": name, "input": arguments, "providerExecuted": not is_clients}


def asked_call_fields(approval: Interrupt) -> Fields:
    call = call_fields(approval.call_id or approval.id, approval.tool or approval.kind, approval.arguments)
    return {**call, "title": approval.message}


def file_part(file: File) -> Fields:
    return {
        "type": "file",
        "mediaType": file.media_type,
        "url": file_url(file) if file.data is None else data_url(file),
    }


def source_parts(result: ToolResult, shown: set[str]) -> Iterator[Fields]:
    """A part for each place that a search cites, unless it is among those `shown`, to which it is added."""
    for passage in result.sources:
        if passage.citation not in shown:
            shown.add(passage.citation)
            yield {
                "type": "source-document",
                "sourceId": passage.citation,
                "mediaType": guess_media_type(passage.source),
                "title": passage.citation,
                "filename": passage.source,
                "providerMetadata": {"agentpool": {"text": passage.text, "base": passage.base, "page": passage.page}},
            }
