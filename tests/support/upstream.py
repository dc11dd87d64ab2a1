"""A scripted OpenAI-compatible provider on loopback, served by threads of the test process.

A reply depends only on its request, so tests can share a daemon, and a restarted daemon gets the same replies:

    prompt = script(Call("refund", order_id=7), Say("done: {result}"))
    prompt = script(alpha=[Say("a")], beta=[HttpError(500)])    # for `openai:alpha` and `openai:beta`

The upstream looks for a script in the last user message and plays step N, where N is the number of assistant messages
after it. With no script it says `<model> says: <last user text>`, and past the last step `<model> got: <results>`.
Every reply reports `USAGE`. As a real provider does, it answers 400 to a history with a tool call that lacks its
result, a result without a call, or arguments that are not JSON. `tests/support/steps.py` describes each step.

    upstream.url                       the `base_url` of a model
    upstream.requests_for(prompt)      each with .body, .headers, .model, .messages, .tools and .results
    wait_until(lambda: upstream.is_holding(hold)); upstream.release(hold); upstream.hung_up(hold)
"""

import json
import re
import select
import socket
import struct
import threading
import uuid
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.steps import Call, Calls, Cut, Die, ErrorChunk, Hold, HttpError, Output, Raw, Say, script, steps_in

__all__ = [
    "USAGE",
    "Call",
    "Calls",
    "Cut",
    "Die",
    "ErrorChunk",
    "Hold",
    "HttpError",
    "Output",
    "Raw",
    "Say",
    "Upstream",
    "chunk",
    "script",
    "text_of",
]

USAGE = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}


def chunk(finish_reason=None, **delta):
    """One chunk for `Raw`: `chunk(content="hi")`, or `chunk("stop")`."""
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def text_of(message):
    """The text of a recorded message, whether its content is a string or a list of parts."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content if "text" in part)


def _role(message):
    """pydantic-ai tells a model why its output was invalid in a fenced user message, which starts no new turn."""
    fenced = message["role"] == "user" and re.search(r"<pyai:(validation_errors|retry_feedback)>", text_of(message))
    return "feedback" if fenced else message["role"]


@dataclass(frozen=True)
class Request:
    body: dict
    headers: dict  # with names in lower case

    @property
    def model(self):
        return self.body["model"]

    @property
    def messages(self):
        return self.body["messages"]

    @property
    def tools(self):
        """The names of the tools on offer."""
        return [tool["function"]["name"] for tool in self.body.get("tools") or []]

    @cached_property  # tests search all of a session's requests by it, some in a loop
    def prompt(self):
        """The text of the last user message."""
        return next((text_of(message) for message in reversed(self.messages) if _role(message) == "user"), "")

    @property
    def results(self):
        """The tool results that follow the last assistant message."""
        return [text_of(message) for message in self._after("assistant") if message["role"] == "tool"]

    def step(self):
        steps = steps_in(self.prompt, self.model)
        played = sum(message["role"] == "assistant" for message in self._after("user"))
        if played < len(steps):
            return steps[played]
        return Say(self.model + (" got: {results}" if steps else " says: {prompt}"))

    def fill(self, text):
        values = {"result": "".join(self.results[-1:]), "results": " | ".join(self.results), "prompt": self.prompt}
        return re.sub(r"\{(results?|prompt)\}", lambda found: values[found[1]], text)

    def _after(self, role):
        last = max((index for index, message in enumerate(self.messages) if _role(message) == role), default=-1)
        return self.messages[last + 1 :]


class Upstream:
    def __init__(self):
        self.requests = []
        self._canned = {}
        self._holding, self._released, self._hung_up = [], set(), set()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.upstream = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def step_for(self, request):
        return request.step()

    def requests_for(self, prompt):
        """The requests whose last user message contains `prompt`, oldest first."""
        return [request for request in self.requests if prompt in request.prompt]

    def canned(self, stream):
        """A base URL under which every request gets this event stream, to stand in for an API of another shape."""
        key = uuid.uuid4().hex
        self._canned[key] = stream
        return self.url.removesuffix("v1") + key

    def is_holding(self, hold):
        return hold.id in self._holding

    def hung_up(self, hold):
        """Whether a client closed its connection while it was being held."""
        return hold.id in self._hung_up

    def release(self, hold):
        """Let the held requests go on, and any later one pass."""
        self._released.add(hold.id)

    def _hold(self, hold, connection):
        self._holding.append(hold.id)
        try:
            while hold.id not in self._released:
                # A client sends nothing while it awaits a response, so a readable socket is a closed one.
                if select.select([connection], [], [], 0.02)[0]:
                    self._hung_up.add(hold.id)
                    raise ConnectionAbortedError
        finally:
            self._holding.remove(hold.id)


def _fault_in(messages):
    unanswered = []
    for message in messages:
        if message["role"] == "tool":
            if message["tool_call_id"] not in unanswered:
                return f"the tool result {message['tool_call_id']} answers no call"
            unanswered.remove(message["tool_call_id"])
            continue
        if unanswered:
            break
        for call in message.get("tool_calls") or []:
            unanswered.append(call["id"])
            try:
                json.loads(call["function"]["arguments"])
            except ValueError:
                return f"the arguments of the tool call {call['id']} are not JSON"
    return f"the tool call {unanswered[0]} has no result" if unanswered else None


def _words(text):
    return re.findall(r"\s*\S+|\s+", text)


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if stream := self.server.upstream._canned.get(self.path.split("/")[1]):
            return self._send(200, stream, {"content-type": "text/event-stream"})
        if self.path != "/v1/chat/completions":
            return self._refuse(404, f"nothing is served at {self.path}")
        self.asked = Request(body, {name.lower(): value for name, value in self.headers.items()})
        self.server.upstream.requests.append(self.asked)
        step = self.server.upstream.step_for(self.asked)
        if fault := _fault_in(self.asked.messages):
            return self._refuse(400, fault)
        if isinstance(step, HttpError):
            return self._refuse(step.status, step.message)
        envelope = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": 1_800_000_000, "model": self.asked.model}
        respond = self._stream if body.get("stream") else self._complete
        return respond(envelope, step)

    def _chunks(self, step):
        match step:
            case str():
                yield from self._chunks(Say(step))
            case Say():
                yield from self._text(self.asked.fill(step.text), step.reasoning)
                yield chunk(step.finish_reason)
            case Call():
                yield from self._chunks(Calls(step))
            case Calls():
                yield from self._text(step.text, step.reasoning)
                yield from self._calls(step.calls)
            case Output():
                value = json.dumps(step.value)
                tool = next((name for name in self.asked.tools if name.startswith(step.tool)), None)
                yield from self._chunks(Call(tool, value) if tool else Say(value))
            case Cut():
                yield from self._text(step.text)
            case Die():
                yield from self._text(step.text)
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                self.connection.close()
                raise ConnectionResetError
            case ErrorChunk():
                yield from self._text(step.text)
                yield {"error": {"message": step.message, "type": "server_error"}}
            case Hold():
                yield from self._text(step.text)
                self.server.upstream._hold(step, self.connection)
                yield from self._chunks(step.then)
            case Raw():
                yield from step.chunks
            case _:
                raise TypeError(f"{step!r} cannot be played once the response has begun")

    def _text(self, text, reasoning=""):
        yield from (chunk(reasoning_content=word) for word in _words(reasoning))
        yield from (chunk(content=word) for word in _words(text))

    def _calls(self, calls):
        for index, call in enumerate(calls):
            call_id = call.call_id or f"call_{uuid.uuid4().hex[:12]}"
            function = {"name": call.tool, "arguments": ""}
            yield chunk(tool_calls=[{"index": index, "id": call_id, "type": "function", "function": function}])
            for word in _words(call.arguments):
                yield chunk(tool_calls=[{"index": index, "function": {"arguments": word}}])
        yield chunk("tool_calls")

    def _stream(self, envelope, step):
        def send(item):
            if isinstance(item, dict):
                item = f"data: {json.dumps({**envelope, 'object': 'chat.completion.chunk', **item})}\n\n"
            data = item.encode(errors="surrogateescape")
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

        self._begin(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked"})
        if not isinstance(step, Raw):
            send(chunk(role="assistant", content=""))
        last = {}
        for last in self._chunks(step):
            send(last)
        if isinstance(last, dict) and any(choice["finish_reason"] for choice in last.get("choices", [])):
            send({"choices": [], "usage": USAGE})
            send("data: [DONE]\n\n")
        send("")

    def _complete(self, envelope, step):
        message, finish_reason = {"role": "assistant", "content": None}, None
        for item in self._chunks(step):
            if "error" in item:
                return self._refuse(500, item["error"]["message"])
            [choice] = item["choices"]
            finish_reason = choice["finish_reason"]
            for key in choice["delta"].keys() & {"content", "reasoning_content"}:
                message[key] = (message.get(key) or "") + choice["delta"][key]
            for call in choice["delta"].get("tool_calls", []):
                if "id" in call:
                    message.setdefault("tool_calls", []).append(call)
                else:
                    message["tool_calls"][-1]["function"]["arguments"] += call["function"]["arguments"]
        choice = {"index": 0, "message": message, "finish_reason": finish_reason}
        body = json.dumps({**envelope, "object": "chat.completion", "choices": [choice], "usage": USAGE})
        return self._send(200, body if finish_reason else body[: len(body) // 2])

    def _refuse(self, status, message):
        kind = "server_error" if status >= 500 else "invalid_request_error"
        # The header keeps retries from costing a test seconds.
        self._send(status, json.dumps({"error": {"message": message, "type": kind}}), {"retry-after-ms": "1"})

    def _send(self, status, body, headers=None):
        data = body.encode()
        self._begin(status, {"content-type": "application/json", "content-length": len(data), **(headers or {})})
        self.wfile.write(data)

    def _begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
