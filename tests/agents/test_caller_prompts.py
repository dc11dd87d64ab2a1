"""A `function` prompt that takes the caller."""

import pytest

from agentpool import AgentPool, ManifestError
from agentpool.requests import Caller
from tests.support.daemon import write_manifest
from tests.support.runs import outcome_of, submit
from tests.support.upstream import text_of

MANIFEST = """
agents:
  desk:
    model: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}"}
    system_prompt:
      - {function: customers.greeting, arguments: {word: Hello}}
      - Be brief.
      - {function: customers.greeting, arguments: {word: Goodbye}}
      - function: customers.tier
"""
CUSTOMERS = """
def greeting(word, caller): return f"Say {word} to {caller.user}."
async def tier(caller): return {"ann": "Gold.", "bob": "Silver.", "eve": None}[caller.user]
"""


@pytest.fixture
def config(tmp_path):
    return write_manifest(tmp_path, MANIFEST, {"customers.py": CUSTOMERS})


async def test_each_caller_gets_a_prompt_of_their_own(config, upstream):
    async with AgentPool(config, db="memory") as pool:
        for user, tier in (("ann", "Gold."), ("bob", "Silver.")):
            await outcome_of(pool, await submit(pool, "Hi", caller=Caller(user)))
            expected = f"Say Hello to {user}.\n\nBe brief.\n\nSay Goodbye to {user}.\n\n{tier}"
            assert text_of(upstream.requests[-1].messages[0]) == expected
        for user, cause in (("eve", "customers.tier must return text"), ("joe", "customers.tier raised KeyError")):
            assert cause in (await outcome_of(pool, await submit(pool, "Hi", caller=Caller(user)))).error.message


def test_wrong_arguments_are_found_at_the_start(config):
    config.write_text(config.read_text().replace("word: Hello", "wort: Hello"))
    with pytest.raises(ManifestError, match="missing a required argument: 'word'"):
        AgentPool(config, db="memory")
