"""What the tests share: a manifest, and small ways to talk to it."""

from tests.support.upstream import text_of

MANIFEST = """
model_variants:
  house: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}", api_key: x}
  small: {identifier: "openai:clerk", base_url: "${UPSTREAM_URL}", api_key: x}
agents:
  desk:
    model: house
    tools: &tools
      - shop.find_order
      - {import_path: shop.refund, requires_confirmation: true}
  clerk: {model: small, tools: *tools}
  curious: {model: house, tools: [{type: question}]}
  forecaster:
    model:
      type: scripted
      rules:
        - {match: weather, call: [{tool: get_weather, arguments: {location: San Francisco}}]}
        - {reasoning: Let me see., reply: Hello there.}
teams:
  pair: {mode: sequential, members: [clerk, desk]}
"""

WEATHER = {
    "type": "function",
    "name": "weather",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}


def answer(request, approve=True, **fields):
    return {"type": "mcp_approval_response", "approval_request_id": request.id, "approve": approve, **fields}


def of_type(response, kind):
    return [item for item in response.output if item.type == kind]


def requests_in(response):
    return of_type(response, "mcp_approval_request")


def reasoning_of(response):
    return [part.text for item in of_type(response, "reasoning") for part in item.summary]


def resent(response):
    return [item.model_dump(exclude_none=True) for item in response.output]


def seen(upstream, prompt):
    """The texts of the model's last request for a prompt."""
    return [text_of(message) for message in upstream.requests_for(prompt)[-1].messages]
