"""Which version a run gets, and what is wrong with versions that cannot be served."""

import json

import pytest

from agentpool import AgentPool, ManifestError
from agentpool.errors import InvalidRequest
from agentpool.evals import Dataset, evaluate
from agentpool.evals.optimization import at_version
from agentpool.manifest import load_manifest
from tests.support.daemon import write_manifest
from tests.support.upstream import Call, Say, script, text_of

MANIFEST = """
model_variants:
  house: {identifier: "openai:house", base_url: "${UPSTREAM_URL}", api_key: none}
agents:
  desk:
    model: house
    system_prompt: Version base.
    tools: [{import_path: shop.refund, requires_confirmation: true}]
    prompt_versions:
      versions: {a: Version a., b: Version b.}
      split: {a: 1, b: 1}
teams:
  line: {mode: sequential, members: [desk]}
"""


def versions_shown(upstream, prompt):
    return [text_of(request.messages[0]).split()[1].rstrip(".") for request in upstream.requests_for(prompt)]


def override(config, **keys):
    config.with_name("prompts.json").write_text(json.dumps({"prompt_versions": {"desk": keys}}))


@pytest.mark.sample()
@pytest.mark.parametrize("node", ["desk", "line"])
async def test_a_session_keeps_its_version_until_that_versions_weight_is_zero(tmp_path, upstream, node):
    config = write_manifest(tmp_path, MANIFEST)

    async def everyone(**split):
        override(config, split=split)
        prompt = script(Say(f"{tmp_path} {split}"))
        async with AgentPool(config) as pool:
            for session in range(6):
                await pool[node].run(prompt, session_id=f"s{session}")
        return versions_shown(upstream, prompt)

    assert await everyone(a=1) == ["a"] * 6
    assert await everyone(a=1e-9, b=1) == ["a"] * 6
    assert await everyone(a=0, b=1) == ["b"] * 6


async def test_sessions_are_shared_out_by_weight_and_each_run_records_its_version(tmp_path, upstream):
    config, prompt = write_manifest(tmp_path, MANIFEST), script(Say(str(tmp_path)))
    async with AgentPool(config, db="memory") as pool:
        replies = [await pool["desk"].run(prompt) for _ in range(30)]
        runs = [await pool.service.runs.get(pool.get_context().local_caller, reply.run_id) for reply in replies]
    assert [run.prompt_version for run in runs] == versions_shown(upstream, prompt)
    assert {run.prompt_version for run in runs} == {"a", "b"}


async def test_a_run_that_waited_resumes_with_its_version_after_the_default_changed(tmp_path, upstream):
    config, prompt = write_manifest(tmp_path, MANIFEST), script(Call("refund", order_id=1), Say(str(tmp_path)))
    override(config, default="a", split={})
    async with AgentPool(config) as pool:
        waiting = [event async for event in pool["desk"].run_stream(prompt)][-1]
    override(config, default="b", split={})
    async with AgentPool(config) as pool:
        await pool.reject(waiting.interrupts[0].id)
    assert versions_shown(upstream, prompt) == ["a", "a"]


async def test_an_evaluation_uses_one_version_whatever_the_split(tmp_path, upstream):
    prompt = script(Say(str(tmp_path)))
    async with AgentPool(write_manifest(tmp_path, MANIFEST), db="memory") as pool:
        for name in (None, "b"):
            await evaluate(at_version(pool["desk"], name), Dataset([{"input": prompt}] * 2))
        with pytest.raises(InvalidRequest, match="Available: base, a, b"):
            at_version(pool["desk"], "c")
    assert versions_shown(upstream, prompt) == ["base", "base", "b", "b"]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"default": "bb"}, "prompts.json:1:42: error: no version is named 'bb'"),
        ({"split": {"c": 1}}, "no version is named 'c'"),
        ({"split": {"a": 0}}, "every weight is 0"),
        ({"split": {"a": -1}}, "0"),
        ({"versions": {"a": "Again."}}, "agents.yml:10:18: error: .*prompts.json has a version 'a' too"),
        ({"versions": {"base": "Mine."}}, "'base' names the agent's own"),
        ({"versions": {"c d": "Hm."}}, "cannot name a version"),
        ({"versions": {"c": {"model": "huose"}}}, "did you mean 'house'"),
        ({"versions": {"c": {"settings": {"temprature": 1}}}}, "temperature"),
        ({"versions": ["c"]}, "must be a map"),
    ],
)
def test_a_mistake_in_the_versions_is_reported_with_its_file(tmp_path, keys, said):
    override(config := write_manifest(tmp_path, MANIFEST), **keys)
    with pytest.raises(ManifestError, match=said):
        load_manifest(config)
