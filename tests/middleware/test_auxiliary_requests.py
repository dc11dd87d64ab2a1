"""A chat UI's request for a title has no tools, and still passes the guardrails."""

import openai
import pytest

from tests.protocols.openai.chat.chat import connect, unique, user
from tests.support.daemon import Daemon
from tests.support.upstream import text_of

MANIFEST = """
agents:
  desk:
    model: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}", api_key: x}
    capabilities: [{type: hooks.Payments, args: {motto: Pay promptly.}}]
    middleware: [{before: hooks.redact}]
teams:
  inner: {mode: sequential, members: [desk], middleware: [{before: hooks.guard}]}
  outer: {mode: sequential, members: [inner]}
"""


@pytest.mark.slow
def test_middleware_and_capabilities_apply_without_their_tools(write, upstream):
    with Daemon(write(MANIFEST), "--protocol", "openai") as daemon, connect(daemon) as client:
        client.chat.completions.create(model="outer", messages=[user(f"### Task: {(mark := unique())} hunter2")])
        [request] = upstream.requests_for(mark)
        assert (request.tools, request.prompt) == ([], f"### Task: {mark} ***")
        assert "Pay promptly." in text_of(request.messages[0])
        with pytest.raises(openai.BadRequestError, match="not allowed here"):
            client.chat.completions.create(model="outer", messages=[user("### Task: forbidden")])
