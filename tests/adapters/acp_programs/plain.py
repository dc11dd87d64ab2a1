"""An ACP program without the SDK. `BEHAVIOUR` holds its quirks as JSON. It notes each request in `heard.jsonl`."""

import json
import os
import sys
import uuid
from pathlib import Path

BEHAVIOUR = json.loads(os.environ["BEHAVIOUR"])


def note(event, **fields):
    with Path("heard.jsonl").open("a", encoding="utf-8") as file:
        file.write(json.dumps({"event": event, **fields}) + "\n")


def send(**message):
    print(BEHAVIOUR.get("noise", "") + json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def error(code, message):
    return {"error": {"code": code, "message": message}}


class PlainAgent:
    def __init__(self):
        self.signed_in = False
        self.blocks = {}

    def answer(self, method, params):
        if method == BEHAVIOUR.get("guarded") and not self.signed_in:
            return error(-32000, "Authentication required")
        match method:
            case "initialize":
                capabilities = {"promptCapabilities": {"image": True}, "loadSession": True}
                methods = BEHAVIOUR.get("methods", [])
                return {"result": {"protocolVersion": 1, "agentCapabilities": capabilities, "authMethods": methods}}
            case "authenticate":
                self.signed_in = params["methodId"] == BEHAVIOUR.get("works")
                return {"result": {}} if self.signed_in else error(-32603, "No key is set")
            case "session/new" | "session/load":
                self.blocks[session := params.get("sessionId") or uuid.uuid4().hex] = []
                return {"result": {"sessionId": session, **BEHAVIOUR.get("session", {})}}
            case "session/set_mode" if BEHAVIOUR.get("keeps_mode"):
                return error(-32602, "No such mode")
            case "session/prompt":
                return self.prompt(params["sessionId"], params["prompt"])
        return {"result": {"configOptions": []}}

    def prompt(self, session, blocks):
        if blocks[-1].get("text") == "forget":
            del self.blocks[session]
        if session not in self.blocks:
            return error(-32002, "Session not found")
        self.blocks[session] += blocks
        if any(block["type"] == "image" for block in self.blocks[session]):
            return error(-32603, "The model cannot read this image")
        update = {"sessionUpdate": "agent_message_chunk", "content": {"type": "text", "text": "done"}}
        send(method="session/update", params={"sessionId": session, "update": update})
        return {"result": {"stopReason": "end_turn"}}


if __name__ == "__main__":
    if sys.argv[1:] == ["debug", "config"]:
        print(Path("opencode.json").read_text(encoding="utf-8") if Path("opencode.json").exists() else "{}")
        sys.exit()
    names = "OPENCODE_PERMISSION", "INITIAL_AGENT_MODE", "GOOSE_MODE"
    note("start", args=sys.argv[1:], env={name: os.environ[name] for name in names if name in os.environ})
    agent = PlainAgent()
    for request in map(json.loads, sys.stdin):
        note(request["method"], **request["params"])
        if "id" in request:
            send(id=request["id"], **agent.answer(request["method"], request["params"]))
