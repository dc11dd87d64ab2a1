"""Stand-ins for the providers' APIs that refuse what the real ones refuse. They go with `Provider`.

with Provider(StrictApi("anthropic")) as provider:
    manifest_model = model_for("anthropic", provider.url)

The model says "ok", or plays the answers in `api.answers` in turn. An answer is a `Reply`, or a list of parts as in
`tests/models/lowlevel/formats.py`. A call is to the tool `api.tool`.
"""

import base64
import json
import re
from dataclasses import dataclass, field
from itertools import count

from tests.models.lowlevel import formats
from tests.support.provider import Reply, events, refusal

APIS = ("chat", "responses", "anthropic", "google")
PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(40)
PDF = b"%PDF-1.4\n%%EOF\n"
FORBIDDEN = "forbidden-words"
"""What the content policy refuses, wherever it stands."""

_PICTURES = {"image/png": b"\x89PNG", "image/jpeg": b"\xff\xd8", "image/gif": b"GIF8", "image/webp": b"RIFF"}
_TAKES = {
    "chat": {**_PICTURES, "application/pdf": b"%PDF"},  # only the audio models take `input_audio`
    "responses": {**_PICTURES, "application/pdf": b"%PDF"},
    "anthropic": {**_PICTURES, "application/pdf": b"%PDF"},
    "google": {**_PICTURES, "application/pdf": b"%PDF", "audio/wav": b"RIFF", "video/mp4": b"\0\0\0"},
}
_TOO_LONG = {
    "chat": "This model's maximum context length is 1000 tokens.",
    "responses": "Your input exceeds the context window of this model.",
    "anthropic": "prompt is too long: 2000 tokens > 1000 maximum",
    "google": "The input token count (2000) exceeds the maximum number of tokens allowed (1000).",
}


def model_for(api, url, **keys):
    if api == "google":
        return formats.model("chat", url, identifier="google:gemini-flash-latest", api_type=None, **keys)
    return formats.model(api, url, **keys)


def objects_in(value):
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from objects_in(item)


def history_of(request):
    return next(request.body[key] for key in ("messages", "input", "contents") if key in request.body)


def words_in(request):
    return json.dumps(history_of(request), ensure_ascii=False)


def files_in(request):
    """The media type and bytes of each file."""
    found = []
    for item in objects_in(history_of(request)):
        if item.get("type") == "base64":
            found.append((item["media_type"], item["data"]))
        elif "input_audio" in item:
            found.append((f"audio/{item['input_audio']['format']}", item["input_audio"]["data"]))
        elif "data" in item and (media_type := item.get("mimeType") or item.get("mime_type")):
            found.append((media_type, item["data"]))
        texts = (value for value in item.values() if isinstance(value, str))
        found += [url.groups() for text in texts if (url := re.fullmatch(r"data:(.*);base64,(.*)", text))]
    return [(media_type, base64.urlsafe_b64decode(data)) for media_type, data in found]


@dataclass
class StrictApi:
    api: str
    text_only: bool = False
    window: int = 10**9
    """In characters of the history's JSON."""
    tool: str = "look"
    answers: list = field(default_factory=list)
    accepted: list = field(default_factory=list)
    refused: list = field(default_factory=list)
    _ids: count = field(default_factory=count)

    def __call__(self, request):
        if fault := self._fault(request):
            self.refused.append(fault)
            code = "context_length_exceeded" if fault == _TOO_LONG[self.api] and self.api != "google" else None
            body = {"type": "error", "error": {"type": "invalid_request_error", "message": fault, "code": code or 400}}
            return Reply(json.dumps(body), 400, refusal(400).headers)
        self.accepted.append(request)
        if "Summarise this conversation" in json.dumps(request.body):
            return self.reply([("text", ["THE GIST"])])
        answer = self.answers.pop(0) if self.answers else [("text", ["ok"])]
        return answer if isinstance(answer, Reply) else self.reply(answer)

    def reply(self, answer, tool=None):
        tool = self.tool if tool is None else tool
        if self.api == "google":
            return Reply(events(_gemini(answer, tool)))
        body = b"".join(formats.FORMATS[self.api](answer, tool)).decode()
        number = next(self._ids)
        return Reply(re.sub(r'"(call|item)_(\d)"', rf'"\1_{number}_\2"', body))

    def _fault(self, request):
        words, items = words_in(request), list(objects_in(history_of(request)))
        if len(words) > self.window:
            return _TOO_LONG[self.api]
        if FORBIDDEN in words:
            return "The prompt was filtered by the content management policy."
        if re.search("[\ud800-\udfff]", words):
            return "The request body is not valid JSON: no low surrogate in string."
        for media_type, data in files_in(request):
            if self.text_only or media_type not in _TAKES[self.api]:
                return f"Invalid content type {media_type}."
            if not data.startswith(_TAKES[self.api][media_type]):
                return "Could not process the file."
        for item in items:
            text = item.get("text") if "text" in item else item.get("content") if item.get("role") == "user" else None
            if self.api in ("anthropic", "google") and (text == [] or (isinstance(text, str) and not text.strip())):
                return "Text content blocks must contain non-whitespace text."
            is_call = item.get("type") in ("tool_use", "function_call") or "arguments" in item or "args" in item
            if is_call and not re.fullmatch(r"[\w-]{1,64}", item.get("name", ""), re.ASCII):
                return "A tool's name does not match the pattern."
            if "arguments" in item and not _is_json(item["arguments"]):
                return "A call's arguments are not JSON."
        calls = sum(i.get("type") in ("tool_use", "function_call", "function") or "functionCall" in i for i in items)
        results = sum(
            i.get("type") in ("tool_result", "function_call_output") or "tool_call_id" in i or "functionResponse" in i
            for i in items
        )
        return None if calls == results else "Each tool call must be followed by its result."


def _is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def _gemini(answer, tool):
    def part(kind, text):
        if kind == "call":
            return {"functionCall": {"name": tool, "args": json.loads(text) if _is_json(text) else {}}}
        return {"text": text, "thought": kind == "reasoning"}

    content = {"role": "model", "parts": [part(kind, "".join(pieces)) for kind, pieces in answer]}
    usage = {"promptTokenCount": 10, "candidatesTokenCount": 5, "totalTokenCount": 15}
    return {"candidates": [{"content": content, "finishReason": "STOP"}], "usageMetadata": usage, "modelVersion": "m"}
