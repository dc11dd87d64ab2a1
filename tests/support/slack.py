"""A stand-in for Slack on loopback, written from its published API. It has never been compared with the real one.

    with Slack() as slack:
        manifest["channels"] = {"slack": slack.settings(agent="desk")}
        event = slack.message("hello", channel="C1", mention=True)     # or .click(message, "approve", user)
        slack.deliver(daemon.url, event)                               # or .push(event), in Socket Mode
        slack.thread(event), slack.messages["C1"], slack.calls, slack.ephemeral
        slack.faults["chat.postMessage"].append(...)                   # see `_Handler.do_POST`

It refuses what Slack documents as errors: a wrong token, JSON for a method that takes a form, too long a text.
"""

import hashlib
import hmac
import itertools
import json
import threading
import time
import uuid
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, urlencode
from urllib.request import ProxyHandler, Request, build_opener

from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from tests.support.daemon import DEADLINE, wait_until

BOT, TEAM = "UBOT", "T1"
BOT_TOKEN, APP_TOKEN, SECRET = "xoxb-1-stand-in", "xapp-1-stand-in", "8f742231b10e8888abcd99yyyzzz85a5"

_TAKE_NO_JSON = {"conversations.history", "conversations.replies", "files.getUploadURLExternal"}
_numbers = itertools.count(1)


class ApiCall(NamedTuple):
    method: str
    arguments: dict
    at: float


class Refused(Exception):
    pass


def new_ts():
    return f"{int(time.time())}.{next(_numbers) % 10**6:06d}"


def new_channel(kind="C"):
    return f"{kind}{uuid.uuid4().hex[:10].upper()}"


def escape(text):
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def labels(message):
    return message.get("metadata", {}).get("event_payload", {})


def shown(message):
    """The text of a message's Markdown and sections."""
    texts = (block["text"] for block in message["blocks"] if block["type"] in ("markdown", "section"))
    return "".join(text if isinstance(text, str) else text["text"] for text in texts)


def buttons(message):
    return {
        each["action_id"]: each
        for block in message["blocks"]
        if block["type"] == "actions"
        for each in block["elements"]
    }


def signed(payload, *, secret=SECRET, age=0):
    """The path, body and headers of the request with which Slack sends a payload."""
    is_click = payload["type"] == "block_actions"
    body = (urlencode({"payload": json.dumps(payload)}) if is_click else json.dumps(payload)).encode()
    sent_at = str(int(time.time()) - age)
    signature = hmac.new(secret.encode(), f"v0:{sent_at}:".encode() + body, hashlib.sha256).hexdigest()
    headers = {"x-slack-request-timestamp": sent_at, "x-slack-signature": f"v0={signature}"}
    headers["content-type"] = "application/x-www-form-urlencoded" if is_click else "application/json"
    return "/slack/actions" if is_click else "/slack/events", body, headers


class Slack:
    def __init__(self):
        self.messages = defaultdict(list)
        """What the app has posted, by channel."""
        self.ephemeral, self.calls, self.acknowledged, self.sockets = [], [], [], []
        self.downloads = []
        """The path and the `Authorization` of each GET."""
        self.uploads = {}
        self.faults = defaultdict(list)
        self._files = {}
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.slack = self
        self._socket_server = serve(self._hold, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        threading.Thread(target=self._socket_server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        self._socket_server.shutdown()

    def settings(self, *, socket_mode=False, **settings):
        transport = {"app_token": APP_TOKEN} if socket_mode else {"signing_secret": SECRET}
        return {"bot_token": BOT_TOKEN, "api_url": f"{self.url}/api/", **transport, **settings}

    def message(self, text, *, channel=None, user="U1", after=None, mention=False, **fields):
        """The event of a message: in the thread of the event `after`, or else in a channel or a new direct message."""
        channel = after["event"]["channel"] if after else channel or new_channel("C" if mention else "D")
        event = {"type": "message", "channel": channel, "user": user, "text": text, "ts": new_ts()}
        if mention:
            event |= {"type": "app_mention", "text": f"<@{BOT}> {text}"}
        else:
            event["channel_type"] = "im" if channel.startswith("D") else "channel"
        if after:
            event["thread_ts"] = after["event"].get("thread_ts", after["event"]["ts"])
        sender = {"team_id": TEAM, "authorizations": [{"team_id": TEAM, "user_id": BOT, "is_bot": True}]}
        return {"type": "event_callback", "event_id": f"Ev{uuid.uuid4().hex}", "event": event | fields, **sender}

    def click(self, message, action, user="U1"):
        return {
            "type": "block_actions",
            "team": {"id": TEAM},
            "user": {"id": user, "team_id": TEAM},
            "channel": {"id": message["channel"]},
            "container": {"type": "message", "message_ts": message["ts"], "channel_id": message["channel"]},
            "message": message,
            "trigger_id": uuid.uuid4().hex,
            "actions": [{**buttons(message)[action], "action_ts": new_ts()}],
        }

    def file(self, name, data, mimetype):
        """A file of a message. `data` may be a URL, to which the download then redirects."""
        self._files[path := f"/files-pri/{uuid.uuid4().hex}"] = data, mimetype
        return {"id": "F1", "name": name, "mimetype": mimetype, "url_private_download": self.url + path}

    def deliver(self, url, payload):
        path, body, headers = signed(payload)
        with build_opener(ProxyHandler({})).open(Request(url + path, body, headers), timeout=DEADLINE) as response:
            assert response.status == 200
        return payload

    def push(self, payload):
        """Send a payload in Socket Mode, and wait until it is acknowledged."""
        kind, envelope = "interactive" if payload["type"] == "block_actions" else "events_api", uuid.uuid4().hex
        wait_until(lambda: self.sockets)[-1].send(
            json.dumps({"type": kind, "envelope_id": envelope, "payload": payload})
        )
        wait_until(lambda: envelope in self.acknowledged)
        return payload

    def thread(self, payload):
        event = payload["event"]
        return [m for m in self.messages[event["channel"]] if m.get("thread_ts") == event.get("thread_ts", event["ts"])]

    def about(self, interrupt_id):
        """The messages that show an approval or a question."""
        everything = itertools.chain(*list(self.messages.values()))
        return [message for message in everything if labels(message).get("interrupt_id") == interrupt_id]

    def _hold(self, socket):
        with suppress(ConnectionClosed):
            socket.send(json.dumps({"type": "hello", "num_connections": 1}))
            self.sockets.append(socket)
            try:
                for frame in socket:
                    self.acknowledged.append(json.loads(frame)["envelope_id"])
            finally:
                self.sockets.remove(socket)

    def _answer(self, method, given):
        match method:
            case "auth.test":
                return {"user_id": BOT, "team_id": TEAM}
            case "apps.connections.open":
                return {"url": f"ws://127.0.0.1:{self._socket_server.socket.getsockname()[1]}/link?ticket=1"}
            case "chat.postMessage":
                self.messages[given["channel"]].append(message := {**_checked(given), "ts": new_ts(), "bot_id": "B1"})
                return {"channel": given["channel"], "ts": message["ts"], "message": message}
            case "chat.postEphemeral":
                self.ephemeral.append(_checked(given))
                return {"message_ts": new_ts()}
            case "chat.update":
                self._posted(given).update(_checked(given))
                return {"channel": given["channel"], "ts": given["ts"]}
            case "chat.delete":
                self.messages[given["channel"]].remove(self._posted(given))
                return {}
            case "conversations.history" | "conversations.replies":
                found = [m for m in self.messages[given["channel"]] if m.get("thread_ts") == given.get("ts")]
                hidden = {} if given.get("include_all_metadata") in ("true", "1") else {"metadata": {}}
                return {"messages": [m | hidden for m in found if float(m["ts"]) > float(given.get("oldest", 0))]}
            case "files.getUploadURLExternal":
                self.uploads[file_id := new_channel("F")] = {"name": given["filename"], "length": int(given["length"])}
                return {"file_id": file_id, "upload_url": f"{self.url}/upload/{file_id}"}
            case "files.completeUploadExternal":
                for upload in (self.uploads[file["id"]] for file in given["files"]):
                    if "channel" in upload or len(upload.get("data", b"")) != upload["length"]:
                        raise Refused("file_not_found")
                    upload.update(channel=given["channel_id"], thread_ts=given.get("thread_ts"))
                return {"files": given["files"]}
        raise Refused("unknown_method")

    def _posted(self, given):
        for message in self.messages[given["channel"]]:
            if message["ts"] == given["ts"]:
                return message
        raise Refused("message_not_found")


def _checked(message):
    blocks = message.get("blocks", [])
    if not (message.get("text") or blocks):
        raise Refused("no_text")
    if len(message.get("text", "")) > 4000:
        raise Refused("msg_too_long")
    sections = [block["text"]["text"] for block in blocks if block["type"] == "section"]
    markdown = "".join(block["text"] for block in blocks if block["type"] == "markdown")
    if len(blocks) > 50 or len(markdown) > 12_000 or not all(0 < len(text) <= 3000 for text in sections):
        raise Refused("invalid_blocks")
    return message


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        slack = self.server.slack
        slack.downloads.append((self.path, self.headers["authorization"]))
        data, mimetype = slack._files[self.path]
        if isinstance(data, str):
            return self._send(302, b"", {"location": data})
        if self.headers["authorization"] != f"Bearer {BOT_TOKEN}":
            data, mimetype = b"<html>Sign in</html>", "text/html"
        return self._send(200, data, {"content-type": mimetype})

    def do_POST(self):
        """A fault is the seconds of a 429, the code of an error, or an `Event` that the answer waits for in vain."""
        slack, body = self.server.slack, self.rfile.read(int(self.headers["content-length"]))
        if self.path.startswith("/upload/"):
            slack.uploads[self.path.removeprefix("/upload/")]["data"] = body
            return self._send(200, b"OK")
        method, is_json = self.path.removeprefix("/api/"), "json" in self.headers.get("content-type", "")
        given = json.loads(body) if is_json else dict(parse_qsl(body.decode()))
        slack.calls.append(ApiCall(method, given, time.monotonic()))
        fault = slack.faults[method].pop(0) if slack.faults[method] else None
        if isinstance(fault, int):
            return self._send(429, b'{"ok": false, "error": "ratelimited"}', {"retry-after": fault})
        try:
            if self.headers["authorization"] != f"Bearer {APP_TOKEN if method.startswith('apps.') else BOT_TOKEN}":
                raise Refused("invalid_auth")
            if isinstance(fault, str) or (is_json and method in _TAKE_NO_JSON):
                raise Refused(fault or "invalid_arguments")
            answer = {"ok": True, **slack._answer(method, given)}
        except Refused as refusal:
            answer = {"ok": False, "error": str(refusal)}
        if isinstance(fault, threading.Event):
            fault.wait(DEADLINE)
            raise ConnectionAbortedError
        return self._send(200, json.dumps(answer).encode(), {"content-type": "application/json"})

    def _send(self, status, data, headers=None):
        self.send_response(status)
        for name, value in {"content-length": len(data), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)
