"""A streamed reply in each provider's format."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import cache
from itertools import count
from typing import Any, NamedTuple


class Stream(NamedTuple):
    """HTTP chunks of one event each."""

    opening: list[bytes]
    delta: Callable[[str], bytes]
    closing: Callable[[], list[bytes]]


def dumps(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def http_chunk(data: bytes, head: bytes = b"") -> bytes:
    """One SSE event as one HTTP chunk."""
    return b"%x\r\n%bdata: %b\n\n\r\n" % (len(head) + len(data) + 8, head, data)


def usage(completion_tokens: int) -> dict[str, object]:
    return {
        "prompt_tokens": 25,
        "completion_tokens": completion_tokens,
        "total_tokens": 25 + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": 0, "audio_tokens": 0},
        "completion_tokens_details": {
            "reasoning_tokens": 0,
            "audio_tokens": 0,
            "accepted_prediction_tokens": 0,
            "rejected_prediction_tokens": 0,
        },
    }


def chat_stream(envelope: dict[str, Any], tokens: list[str], *, with_usage: bool) -> Stream:
    def event(delta: dict[str, str | None], finish_reason: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return http_chunk(dumps({**envelope, "choices": [choice], "usage": None, "obfuscation": "x7Qa"}))

    def text(token: str) -> bytes:
        return event({"content": token})

    used = [http_chunk(dumps({**envelope, "choices": [], "usage": usage(len(tokens))}))] if with_usage else []
    opening = [event({"role": "assistant", "content": "", "refusal": None})]
    return Stream(opening, cache(text), lambda: [event({}, "stop"), *used, http_chunk(b"[DONE]")])


def responses_stream(model: str, tokens: list[str]) -> Stream:
    numbers = count()

    def event(kind: str, **fields: object) -> bytes:
        return _typed(f"response.{kind}", sequence_number=next(numbers), **fields)

    place = {"item_id": "msg_1", "output_index": 0, "content_index": 0}
    part: dict[str, Any] = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
    item: dict[str, Any] = {"id": "msg_1", "type": "message", "role": "assistant", "status": "in_progress"}
    response: dict[str, Any] = {"id": "resp_1", "object": "response", "created_at": 1, "model": model, "tools": []}

    def text(token: str) -> bytes:
        return event("output_text.delta", **place, delta=token, logprobs=[])

    def closing() -> list[bytes]:
        whole = {**part, "text": "".join(tokens)}
        done = {**item, "status": "completed", "content": [whole]}
        used = {
            "input_tokens": 25,
            "output_tokens": len(tokens),
            "total_tokens": 25 + len(tokens),
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        return [
            event("output_text.done", **place, text=whole["text"], logprobs=[]),
            event("content_part.done", **place, part=whole),
            event("output_item.done", output_index=0, item=done),
            event("completed", response={**response, "status": "completed", "output": [done], "usage": used}),
        ]

    opening = [
        event("created", response={**response, "status": "in_progress", "output": []}),
        event("in_progress", response={**response, "status": "in_progress", "output": []}),
        event("output_item.added", output_index=0, item={**item, "content": []}),
        event("content_part.added", **place, part=part),
    ]
    return Stream(opening, text, closing)


def anthropic_stream(model: str, tokens: list[str]) -> Stream:
    def text(token: str) -> bytes:
        return _typed("content_block_delta", index=0, delta={"type": "text_delta", "text": token})

    message: dict[str, Any] = {"id": "msg_1", "type": "message", "role": "assistant", "model": model, "content": []}
    opening = [
        _typed("message_start", message={**message, "usage": {"input_tokens": 25, "output_tokens": 1}}),
        _typed("content_block_start", index=0, content_block={"type": "text", "text": ""}),
    ]
    closing = [
        _typed("content_block_stop", index=0),
        _typed("message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": len(tokens)}),
        _typed("message_stop"),
    ]
    return Stream(opening, cache(text), lambda: closing)


def _typed(kind: str, **fields: object) -> bytes:
    return http_chunk(dumps({"type": kind, **fields}), f"event: {kind}\n".encode())
