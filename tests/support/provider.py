"""A provider of any shape on loopback, whose replies may depend on what came before, unlike the upstream's.

with Provider(refusal(429), HANG, said("hello")) as provider:    # in turn; the last one is repeated
with Provider(lambda request: said(request.prompt)) as provider:
provider.url, provider.requests, provider.paths
"""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.upstream import USAGE, Request, chunk


@dataclass
class Reply:
    body: str = ""
    status: int = 200
    headers: dict = field(default_factory=lambda: {"content-type": "text/event-stream"})
    then: str = "end"  # or "hang", until the client leaves, or "die"


HANG = Reply(status=0, then="hang")


def events(*items, named=False):
    return "".join((f"event: {item['type']}\n" if named else "") + f"data: {json.dumps(item)}\n\n" for item in items)


def chunks(*items):
    return events(*({"id": "1", "created": 1, "model": "m", "object": "chat.completion.chunk", **i} for i in items))


def said(text):
    return Reply(chunks(chunk(content=text), chunk("stop"), {"choices": [], "usage": USAGE}) + "data: [DONE]\n\n")


def called(tool, call_id, **arguments):
    call = {
        "index": 0,
        "id": call_id,
        "type": "function",
        "function": {"name": tool, "arguments": json.dumps(arguments)},
    }
    return Reply(chunks(chunk(tool_calls=[call]), chunk("tool_calls")) + "data: [DONE]\n\n")


def broken(text, then="die"):
    return Reply(chunks(chunk(content=text)), then=then)


def refusal(status, message="no", code=None, **headers):
    body = json.dumps({"error": {"message": message, "code": code or status}, "message": message})
    names = {name.replace("_", "-"): value for name, value in headers.items()}
    return Reply(body, status, {"content-type": "application/json", **names})


class Provider(ThreadingHTTPServer):
    def __init__(self, *replies):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.replies, self.requests, self.paths = list(replies), [], []
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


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
        request = Request(body, {name.lower(): value for name, value in self.headers.items()})
        self.server.requests.append(request)
        self.server.paths.append(self.path)
        replies = self.server.replies
        reply = replies.pop(0) if len(replies) > 1 else replies[0]
        reply = reply(request) if callable(reply) else reply
        if reply.status:
            data = reply.body.encode()
            self.send_response(reply.status)
            for name, value in {**reply.headers, "content-length": len(data) + (reply.then != "end")}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)
        if reply.then == "hang":
            self.connection.recv(1)
        self.close_connection = reply.then != "end"
