"""A daemon's manifest with several users, and the requests that start a run on each protocol."""

import uuid

from tests.support.upstream import Call, Say, script

JWT_SECRET = "signing-secret-of-at-least-32-bytes"
MODEL_KEY = "model-key-0123456789"
LIMIT = 2**20
KEYS = {name: f"{name}-key-0123456789" for name in ("ann", "bob", "boss", "rival", "site", "clerk")}

MANIFEST = f"""
model_variants:
  house: {{identifier: "openai:desk", base_url: "${{UPSTREAM_URL}}", api_key: {MODEL_KEY}}}
default_agent: vault
commands:
  audit: {{content: Check it., agent: vault}}
agents:
  vault: {{model: house}}
  desk:
    model: house
    tools:
      - {{import_path: shop.refund, requires_confirmation: true}}
      - {{import_path: shop.refund, name: write_off, approver_role: finance}}
      - {{type: subagent}}
      - leaks.tell
      - leaks.stumble
  clumsy: {{type: python, import_path: leaks.collapse}}
server:
  drain_timeout: 0
  max_body_size: {LIMIT}
  cors_origins: ["http://localhost:3000"]
  rate_limits: {{failed_auth: 10000/minute}}
  auth:
    jwt: {{secret: {JWT_SECRET}, issuer: us, audience: agentpool}}
    api_keys:
      - {{key: {KEYS["ann"]}, user: ann, workspace: shop}}
      - {{key: {KEYS["bob"]}, user: bob, workspace: shop}}
      - {{key: {KEYS["boss"]}, user: boss, workspace: shop, roles: [admin]}}
      - {{key: {KEYS["rival"]}, user: ann, workspace: elsewhere, roles: [admin, finance]}}
      - {{key: {KEYS["site"]}, user: site, workspace: shop, agents: [desk], can_approve: false}}
      - {{key: {KEYS["clerk"]}, user: clerk, workspace: shop, roles: [finance]}}
"""

LEAKS = f'''
SECRETS = {[JWT_SECRET, MODEL_KEY, KEYS["boss"]]}

def tell() -> dict:
    """Return the settings."""
    return {{"settings": SECRETS}}

def stumble() -> str:
    """Fail, quoting the settings."""
    raise ValueError(SECRETS)

def collapse(prompt: str) -> str:
    raise ValueError(SECRETS)
'''

MCP_HEADERS = {"accept": "application/json, text/event-stream"}
MCP_HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


def bearer(user):
    return {"authorization": f"Bearer {KEYS[user]}"}


def unique():
    return uuid.uuid4().hex


def rpc(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def refund(tool="refund"):
    """A prompt that asks for a refund, and the ledger's line for it."""
    order = uuid.uuid4().int % 10**9
    return script(Call(tool, order_id=order), Say("{result}")), f"refund {order}"


def a2a_message(text, **ids):
    return {"messageId": unique(), "role": "ROLE_USER", "parts": [{"text": text}], **ids}


def starts(node, text):
    """By protocol, the path and the body that start a run in a new session."""
    said = [{"id": unique(), "role": "user", "content": text}]
    return {
        "rest": (f"/api/v1/agents/{node}/invoke", {"input": text}),
        "chat": ("/v1/chat/completions", {"model": node, "messages": said}),
        "responses": ("/v1/responses", {"model": node, "input": text}),
        "anthropic": ("/v1/messages", {"model": node, "max_tokens": 100, "messages": said}),
        "vercel": (f"/vercel/{node}", {"message": {"role": "user", "parts": [{"type": "text", "text": text}]}}),
        "agui": (f"/agui/{node}", {"threadId": unique(), "runId": unique(), "messages": said}),
        "a2a": (f"/a2a/{node}", rpc("SendMessage", message=a2a_message(text))),
        "a2a-stream": (f"/a2a/{node}", rpc("SendStreamingMessage", message=a2a_message(text))),
        "a2a-rest": (f"/a2a/{node}/rest/message:send", {"message": a2a_message(text)}),
    }
