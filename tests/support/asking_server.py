"""An MCP server on stdio that asks its user, and has tools that never answer. It uses no SDK, to start at once.

Its argument is the protocol revision that it speaks, or `mute` for a server that answers nothing.
"""

import json
import os
import sys
import time

FORM = {
    "type": "object",
    "properties": {
        "seats": {"type": "integer", "title": "Seats", "minimum": 1},
        "room": {"type": "string", "oneOf": [{"const": "in", "title": "Inside"}, {"const": "out", "title": "Terrace"}]},
        "note": {"type": "string"},
    },
    "required": ["seats", "room"],
}
REQUESTS = {
    "book": {"mode": "form", "message": "Which table?", "requestedSchema": FORM},
    "pay": {"mode": "url", "message": "Pay first.", "url": "https://pay.example/7", "elicitationId": "7"},
}
MODERN = "2026-07-28"

calls, asking = [], {}


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def reply(request_id, **result):
    extra = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"} if sys.argv[1] == MODERN else {}
    send(id=request_id, result=extra | result)


def finish(request_id, **data):
    reply(request_id, content=[{"type": "text", "text": json.dumps(data | {"pid": os.getpid(), "calls": calls})}])


def call(request_id, params):
    calls.append(name := params["name"])
    request = {"method": "elicitation/create", "params": REQUESTS.get(name)}
    if name == "hang":
        time.sleep(1000)
    elif name == "status":
        finish(request_id)
    elif params.get("requestState") == "asked":
        finish(request_id, **params["inputResponses"]["it"])
    elif name in REQUESTS and sys.argv[1] == MODERN:
        reply(request_id, resultType="input_required", inputRequests={"it": request}, requestState="asked")
    elif name in REQUESTS:
        asking[f"ask-{request_id}"] = request_id
        send(id=f"ask-{request_id}", **request)


def serve(version):
    for message in map(json.loads, sys.stdin):
        match version != "mute" and "id" in message and message.get("method"):
            case "server/discover" if version == MODERN:
                reply(message["id"], supportedVersions=[MODERN], capabilities={"tools": {}})
            case "initialize":
                about = {"name": "asking", "version": "1"}
                reply(message["id"], protocolVersion=version, capabilities={"tools": {}}, serverInfo=about)
            case "tools/list":
                names = [*REQUESTS, "status", "hang", "slow"]
                reply(message["id"], tools=[{"name": name, "inputSchema": {"type": "object"}} for name in names])
            case "tools/call":
                call(message["id"], message["params"])
            case None:
                finish(asking.pop(message["id"]), **message.get("result", {}))
            case str():
                send(id=message["id"], error={"code": -32601, "message": "Method not found"})


if __name__ == "__main__":
    serve(sys.argv[1])
