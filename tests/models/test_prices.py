"""Prices, reported costs, and the limits that depend on them."""

import pytest
from genai_prices import calc_price
from genai_prices.data_snapshot import get_snapshot
from pydantic_ai.usage import RequestUsage

from agentpool import AgentPool, ManifestError, RunError
from agentpool.models.prices import ModelPricing
from tests.models.stand_ins import answer, desk, with_usage
from tests.support.provider import Provider

PRICE = {"input": 2, "output": 10, "cached_input": 0.5}
TOKENS = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100}
WATCHED = {"capabilities": [{"type": "Thinking"}]}  # so that pydantic-ai reads the stream itself
UNPRICED = {"identifier": "openai:house", "base_url": "http://127.0.0.1:9"}
LIMIT = {"cost_limit": 1}


@pytest.mark.sample("agent")
@pytest.mark.parametrize("agent", [None, WATCHED])
@pytest.mark.parametrize(
    ("keys", "usage", "cost"),
    [
        ({"price": PRICE}, TOKENS, 0.003),
        ({"price": PRICE}, TOKENS | {"prompt_tokens_details": {"cached_tokens": 400}}, 0.0024),
        ({"price": PRICE, "identifier": "openai:gpt-4o"}, TOKENS, 0.003),
        ({"identifier": "openai:gpt-4o"}, TOKENS, 0.0035),
        ({"price": {"input": 0, "output": 0}}, {}, 0),
        ({}, TOKENS | {"cost": 0.25}, 0.25),
        ({}, TOKENS | {"cost": {"total_cost": 0.25}}, 0.25),
        ({"price": PRICE}, TOKENS | {"cost": 0}, 0),
        ({}, TOKENS | {"cost": -1}, None),
        ({}, TOKENS, None),
        ({"price": PRICE}, {}, None),
    ],
)
async def test_a_runs_cost(agent, keys, usage, cost):
    async with desk(with_usage(**usage), agent=agent, **keys) as (node, _):
        assert (await node.run("hi")).usage.cost == pytest.approx(cost)


@pytest.mark.parametrize("api", ["responses", "anthropic"])
async def test_a_price_holds_on_the_other_apis(api):
    async with desk(answer(api), api=api, price=PRICE) as (node, _):
        usage = (await node.run("hi")).usage
    assert usage.cost == pytest.approx((usage.input_tokens * 2 + usage.output_tokens * 10) / 1e6) != 0


@pytest.mark.parametrize(
    "manifest",
    [
        {"agents": {"a": {"model": UNPRICED}}, "limits": LIMIT},
        {"agents": {"a": {"model": UNPRICED, "usage_limits": LIMIT}}},
        {"agents": {"a": {"model": {"models": ["scripted", UNPRICED]}, "usage_limits": LIMIT}}},
        {"agents": {"a": {"model": "scripted"}}, "model_variants": {"house": UNPRICED}, "limits": LIMIT},
        {
            "agents": {
                "a": {
                    "model": "scripted",
                    "connections": [{"name": "b", "stop_condition": {"type": "cost", "max_cost": 1}}],
                },
                "b": {"model": UNPRICED},
            }
        },
    ],
    ids=["the pool's", "an agent's", "a fallback", "a variant", "a condition"],
)
def test_a_limit_on_a_model_without_a_price_is_an_error_at_load(manifest):
    with pytest.raises(ManifestError, match=r"'openai:house'.*'price'"):
        AgentPool(manifest, db="memory")


@pytest.mark.parametrize(
    "where", [{"top": {"limits": {"cost_limit": 0.002}}}, {"agent": {"usage_limits": {"cost_limit": 0.002}}}]
)
@pytest.mark.filterwarnings("ignore::pydantic_ai.exceptions.UsageLimitUnavailableWarning")
@pytest.mark.parametrize(("usage", "words"), [(TOKENS, "reached a limit"), ({}, "reported no usage")])
async def test_a_limit_stops_a_run_that_passes_it_or_cannot_be_measured(where, usage, words):
    async with desk(with_usage(**usage), price=PRICE, **where) as (node, _):
        with pytest.raises(RunError, match=words):
            await node.run("hi")


async def test_a_total_with_an_unknown_part_is_null_and_its_known_part_is_still_limited():
    with Provider(with_usage(**TOKENS)) as provider:
        priced = {"model": {"identifier": "openai:m", "base_url": provider.url, "price": PRICE}}
        teams = {"short": ["one", "free"], "long": ["one", "free", "two"]}
        manifest = {
            "agents": {"one": priced, "free": {"model": "scripted"}, "two": priced},
            "teams": {name: {"mode": "sequential", "members": members} for name, members in teams.items()},
            "limits": {"cost_limit": 0.005},
        }
        async with AgentPool(manifest, db="memory") as pool:
            assert (await pool["short"].run("hi")).usage.cost is None
            with pytest.raises(RunError, match=r"spent 0\.006"):
                await pool["long"].run("hi")


async def test_a_response_that_is_not_streamed_is_priced_too(ask, model_config):
    """As a judge's is."""
    result = await ask("hi", model_config(price=PRICE), stream=False)
    assert float(result.response.usage.cost) == pytest.approx((10 * 2 + 5 * 10) / 1e6)


@pytest.mark.parametrize("provider", ["openai", "anthropic", "google", "deepseek", "perplexity"])
def test_a_listed_model_costs_what_the_price_list_calculates(provider):
    def listed_cost(usage, name):
        try:
            return calc_price(usage, name, provider_id=provider).total_price
        except (LookupError, ValueError):
            return None

    usages = [
        RequestUsage(input_tokens=25, output_tokens=7),
        RequestUsage(input_tokens=900_000, cache_read_tokens=300, cache_write_tokens=50, output_tokens=7),
        RequestUsage(input_tokens=25, output_tokens=700, output_reasoning_tokens=600),
        RequestUsage(input_tokens=900, input_audio_tokens=500, output_tokens=7),
        RequestUsage(input_tokens=900, cache_write_tokens=50, cache_write_1h_tokens=50),
        RequestUsage(input_tokens=25, cache_read_tokens=300),
    ]
    for model in get_snapshot().find_provider("", provider, None).models:
        pricing = ModelPricing(model.id, provider, None, None)
        assert [pricing.cost(usage) for usage in usages] == [listed_cost(usage, model.id) for usage in usages], model.id
