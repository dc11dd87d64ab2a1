"""One answer in each of the three upstream formats. An answer is a list of (kind, pieces): text, reasoning or call."""

import json
from itertools import count


def _sse(data, named=True, ascii_only=False):
    head = f"event: {data['type']}\n" if named else ""
    return f"{head}data: {json.dumps(data, ensure_ascii=ascii_only)}\n\n".encode(errors="backslashreplace")


def chat(answer, tool="find_order"):
    def chunk(finish_reason=None, **delta):
        return {"choices": [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}]}

    chunks, calls = [chunk(role="assistant", content="")], 0
    for kind, pieces in answer:
        if kind == "call":
            start = {"index": calls, "id": f"call_{calls}", "type": "function", "function": {"name": tool}}
            chunks.append(chunk(tool_calls=[start]))
            chunks += [chunk(tool_calls=[{"index": calls, "function": {"arguments": piece}}]) for piece in pieces]
            calls += 1
        else:
            chunks += [chunk(**{"content" if kind == "text" else "reasoning_content": piece}) for piece in pieces]
    chunks.append(chunk("tool_calls" if calls else "stop"))
    chunks.append({"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}})
    envelope = {"id": "c1", "object": "chat.completion.chunk", "created": 1_800_000_000, "model": "m", "usage": None}
    events = [
        _sse(envelope | item | {"obfuscation": "x" * (place % 5)}, named=False, ascii_only=place % 2)
        for place, item in enumerate(chunks)
    ]
    return [*events, b"data: [DONE]\n\n"]


def responses(answer, tool="find_order"):
    events, output, numbers = [], [], count()

    def add(kind, **fields):
        events.append(_sse({"type": f"response.{kind}", "sequence_number": next(numbers), **fields}))

    response = {"id": "resp_1", "object": "response", "created_at": 1_800_000_000, "model": "m", "output": []}
    add("created", response=response | {"status": "in_progress"})
    for index, (kind, pieces) in enumerate(answer):
        whole, at = "".join(pieces), {"item_id": f"item_{index}", "output_index": index}
        if kind == "text":
            item = {"type": "message", "role": "assistant", "content": []}
            name, at = "output_text", at | {"content_index": 0, "logprobs": []}
            done = {"content": [{"type": "output_text", "text": whole, "annotations": []}]}
        elif kind == "reasoning":
            item = {"type": "reasoning", "summary": []}
            name, at = "reasoning_summary_text", at | {"summary_index": 0}
            done = {"summary": [{"type": "summary_text", "text": whole}], "encrypted_content": "sealed"}
        else:
            item = {"type": "function_call", "call_id": f"call_{index}", "name": tool, "arguments": ""}
            name, done = "function_call_arguments", {"arguments": whole}
        item["id"] = at["item_id"]
        add("output_item.added", output_index=index, item=item)
        if kind == "reasoning":
            add("reasoning_summary_part.added", part={"type": "summary_text", "text": ""}, **at)
        for piece in pieces:
            add(f"{name}.delta", delta=piece, obfuscation="x" * len(piece), **at)
        add(f"{name}.done", **{"arguments" if kind == "call" else "text": whole}, **at)
        output.append(item | done | {"status": "completed"})
        add("output_item.done", output_index=index, item=output[-1])
    usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
    add("completed", response=response | {"status": "completed", "output": output, "usage": usage})
    return events


def anthropic(answer, tool="find_order"):
    usage = {"input_tokens": 10, "output_tokens": 1}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": usage}
    events = [{"type": "message_start", "message": message}]
    for index, (kind, pieces) in enumerate(answer):
        block, name, key = {
            "text": ({"type": "text", "text": ""}, "text_delta", "text"),
            "reasoning": ({"type": "thinking", "thinking": "", "signature": ""}, "thinking_delta", "thinking"),
            "call": (
                {"type": "tool_use", "id": f"call_{index}", "name": tool, "input": {}},
                "input_json_delta",
                "partial_json",
            ),
        }[kind]
        deltas = [{"type": name, key: piece} for piece in pieces]
        if kind == "reasoning":
            deltas.append({"type": "signature_delta", "signature": "signed"})
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    reason = "tool_use" if any(kind == "call" for kind, _ in answer) else "end_turn"
    events.append({"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": 5}})
    return [_sse(event) for event in [*events, {"type": "message_stop"}]]


FORMATS = {"chat": chat, "responses": responses, "anthropic": anthropic}


def model(name, url, **keys):
    """The manifest's model for a format."""
    usual = {"base_url": url, "api_key": "key", "resilience": {"retry": {"attempts": 1}}}
    if name == "anthropic":
        return {"identifier": "anthropic:claude-sonnet-5-5"} | usual | keys
    return {"identifier": "openai:m", "api_type": name} | usual | keys
