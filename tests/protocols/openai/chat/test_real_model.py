import os
import subprocess
from pathlib import Path

import httpx2
import pytest

from tests.protocols.openai.chat.chat import Chat, connect
from tests.support import shop
from tests.support.daemon import free_port, is_listening, wait_until

ROOT = Path(__file__).parents[4]

MANIFEST = """
agents:
  desk:
    model: {identifier: "openai:${MODEL}", base_url: "${MODEL_URL}", api_key: "${MODEL_KEY}", temperature: 0}
    tools: [orders.lookup_order]
  careful:
    model: {identifier: "openai:${MODEL}", base_url: "${MODEL_URL}", api_key: "${MODEL_KEY}", temperature: 0}
    tools: [{import_path: orders.lookup_order, requires_confirmation: true}]
"""

TOOLS = '''
from pathlib import Path

def lookup_order(order_id: str) -> str:
    """Look up an order."""
    with Path(__file__).with_name("ledger.txt").open("a") as ledger:
        print("looked up", file=ledger)
    return "It has shipped."
'''


@pytest.fixture(scope="module")
def endpoint():
    if url := os.environ.get("AGENTPOOL_TEST_MODEL_URL"):
        yield url, os.environ["AGENTPOOL_TEST_MODEL"]
        return
    if not (ROOT / ".cache/local-model/smol.gguf").exists():
        pytest.fail("Run scripts/local-model first, or set AGENTPOOL_TEST_MODEL_URL and AGENTPOOL_TEST_MODEL.")
    port = free_port()
    url = f"http://127.0.0.1:{port}"

    def is_ready():
        assert server.poll() is None, "llama-server exited"
        return is_listening(port) and httpx2.get(f"{url}/health", timeout=60).is_success

    with subprocess.Popen([ROOT / "scripts/local-model", "serve", str(port)]) as server:
        try:
            wait_until(is_ready)
            yield f"{url}/v1", "smol"
        finally:
            server.kill()


@pytest.fixture
def daemon(endpoint, start_daemon):
    url, model = endpoint
    env = {"MODEL_URL": url, "MODEL": model, "MODEL_KEY": os.environ.get("AGENTPOOL_TEST_MODEL_KEY", "unused")}
    return start_daemon(MANIFEST, "--protocol", "openai", env=env, files={"orders.py": TOOLS})


@pytest.mark.real_model
def test_a_real_model_calls_a_tool_and_answers(daemon):
    with connect(daemon) as client:
        chat = Chat(client, streamed=True)
        reply = chat.say("Look up order 42.", max_tokens=64)
    print(reply)
    assert shop.ledger(daemon.folder) == ["looked up"]
    assert reply
    assert chat.last.choices[0].finish_reason in ("stop", "length")


@pytest.mark.real_model
def test_a_real_models_gated_call_runs_once_after_its_approval(daemon):
    with connect(daemon) as client:
        chat = Chat(client, streamed=True)
        question = chat.say("Look up order 42.", model="careful", max_tokens=64)
        assert "lookup_order" in question
        assert shop.ledger(daemon.folder) == []
        reply = chat.say("approve", model="careful", max_tokens=64)
    print(question, reply)
    assert shop.ledger(daemon.folder) == ["looked up"]
    assert reply
