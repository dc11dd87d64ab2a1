"""Clients other than the Python SDK."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.protocols.openai.chat.chat import order
from tests.support.daemon import AGENTPOOL, DEADLINE, child_env
from tests.support.upstream import Call, Cut, Say, script


@pytest.mark.slow
def test_the_npm_sdk_holds_whole_conversations(daemon, node):
    number = order()
    prompts = {
        "own": script(Call("find_order", order_id=7), Say("{result}", reasoning="So.")),
        "gated": script(Call("refund", order_id=number), Say("{result}")),
        "weather": script(Call("weather", city="Oslo"), Say("{result}")),
        "long": script(Say("Once upon", finish_reason="length")),
        "cut": script(Cut()),
    }
    done = node("responses.mjs", f"{daemon.url}/v1", input=json.dumps(prompts))
    expected = {
        "own": "order 7 has shipped",
        "approved": f"refunded order {number}",
        "weather": "rain in Oslo",
        "long": "incomplete",
        "cut": "model_misbehaved",
    }
    resumed = {"first": 4, "text": expected["own"], "items": ["message", "mcp_call", "message"]}
    assert json.loads(done.stdout) == {"whole": expected, "streamed": expected, "resumed": resumed}
    assert done.stderr == ""


@pytest.mark.soak
@pytest.mark.parametrize(
    "options",
    [
        # It does not know the two reasoning_summary_text events, although its own schema lists them.
        ["--format", "open-responses", "--ignore", "reasoning_summary_text"],
        ["--format", "openai-chat"],
    ],
    ids=lambda options: options[1],
)
def test_llm_comply_passes(daemon, options):
    program = Path(AGENTPOOL).with_name("llm-comply")
    command = [program, *options, "-u", f"{daemon.url}/v1", "-k", "unused", "-m", "forecaster"]
    done = subprocess.run(command, env=child_env(), capture_output=True, encoding="utf-8", timeout=DEADLINE)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Tool Calling" in done.stdout
