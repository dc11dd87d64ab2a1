import json
from pathlib import Path

import pytest

from tests.protocols.openai.chat.chat import order, unique
from tests.support import shop
from tests.support.upstream import Call, Cut, Say, script


@pytest.mark.slow
def test_the_npm_sdk_holds_whole_conversations(daemon, node):
    number, line = order(), unique()
    prompts = {
        "own": script(Call("add", a=2, b=3), Call("find_order", order_id=7), Say("{result}", reasoning="So.")),
        "gated": script(Call("refund", order_id=number), Say("{result}")),
        "weather": script(Call("weather", city="Oslo"), Say("{result}")),
        "cut": script(Call("record", line=line), Cut()),
    }
    done = node(Path(__file__).with_name("client.mjs"), f"{daemon.url}/v1", input=json.dumps(prompts))
    results = json.loads(done.stdout)
    assert "desk" in results["models"]
    expected = {
        "own": "order 7 has shipped",
        "tokens": 45,
        "approved": f"refunded order {number}",
        "weather": "rain in Oslo",
        "cut": "model_misbehaved",
        "unknown": "model_not_found",
    }
    assert (results["whole"], results["streamed"]) == (expected, expected)
    assert shop.ledger(daemon.folder).count(line) == 2  # once for each request: the SDK repeated neither
