"""Budgets hold under concurrent requests, and refuse no one while they have room."""

import asyncio
from collections import Counter
from datetime import UTC, datetime

import pytest

from agentpool import AgentPool, ManifestError
from agentpool.budgets import PeriodBudget
from agentpool.errors import BudgetExceeded
from agentpool.events import RunCompleted, TextDelta
from agentpool.messages import now
from agentpool.requests import Caller
from agentpool.store import balances, schema
from tests.adapters.acp_programs.pools import desk, serving
from tests.automation.pools import FREQUENT, served
from tests.automation.receiver import receiving
from tests.spend.pools import ADA, BOB, CENT, manifest, model, usage
from tests.support.daemon import async_wait_until
from tests.support.runs import LOCAL, outcome_of, records_of, submit
from tests.support.upstream import Call, Hold, script

UNPRICED = {"identifier": "openai:house", "base_url": "${UPSTREAM_URL}"}


@pytest.fixture
def config():
    return manifest({"per_user": "0.03/day"})


async def attempt(pool, caller, prompt="hello", node="desk", **fields):
    """`completed`, or the code with which the run was refused or failed."""
    try:
        outcome = await outcome_of(pool, await submit(pool, prompt, node, caller, **fields))
    except BudgetExceeded as refusal:
        return refusal.code
    return "completed" if isinstance(outcome, RunCompleted) else outcome.error.code


@pytest.mark.parametrize(
    ("text", "start", "end"),
    [
        ("5/day", (2026, 12, 31), (2027, 1, 1)),
        ("$0.5 per week", (2026, 12, 28), (2027, 1, 4)),
        ("9/month", (2026, 12, 1), (2027, 1, 1)),
    ],
)
def test_a_period_is_one_of_the_calendar_in_utc(text, start, end):
    period = PeriodBudget.parse(text).period_at(datetime.fromisoformat("2027-01-01T00:30+01:00"))
    assert period == (datetime(*start, tzinfo=UTC), datetime(*end, tzinfo=UTC))


@pytest.mark.parametrize("max_tokens", [5, None], ids=["known maximum", "no maximum"])
async def test_concurrent_runs_in_two_pools_pass_a_budget_by_at_most_one_request(open_pool, store, max_tokens):
    config = manifest({"per_workspace": "0.055/day"}, agents={"desk": {"model": model("desk", max_tokens=max_tokens)}})
    pools = [await open_pool(manifest=config, db=store.url) for _ in range(2)]
    endings = await asyncio.gather(*(attempt(pools[n % 2], Caller(f"user{n % 3}")) for n in range(14)))
    assert Counter(endings) == {"completed": 6, "budget_exceeded": 8}
    [status] = (await pools[0].service.usage.budgets(LOCAL)).items
    assert (status.spent, status.reserved) == (0.06, 0)


async def test_requests_run_together_while_the_budget_covers_them_and_others_wait(open_pool, upstream):
    pool = await open_pool(manifest=manifest({"per_user": "0.03/day"}), db="memory")
    held = [await submit(pool, prompt := script(hold := Hold()))]
    held += [await submit(pool, prompt) for _ in range(2)]
    await async_wait_until(lambda: len(upstream.requests_for(prompt)) == 3)
    waiting = await submit(pool, "hello")
    assert await attempt(pool, ADA) == "completed"
    assert (await pool.service.runs.get(LOCAL, waiting.id)).status == "running"

    await pool.service.runs.cancel(LOCAL, held.pop().id)  # its two words cost less than it had reserved
    assert isinstance(await outcome_of(pool, waiting), RunCompleted)
    upstream.release(hold)
    assert [type(await outcome_of(pool, run)) for run in held] == [RunCompleted] * 2


async def test_each_key_user_and_workspace_has_its_own_budget(open_pool):
    pool = await open_pool(manifest=manifest({"per_user": "0.02/day", "per_workspace": "0.04/month"}), db="memory")
    key = Caller("shop", key_id="key_1", budget="0.01/week", can_name_end_users=True)
    assert [await attempt(pool, ADA) for _ in range(2)] == ["completed"] * 2
    assert await attempt(pool, key.for_end_user("kim")) == "completed"
    for caller, whose in ((ADA, r"user's budget of \$0.02/day"), (key.for_end_user("lee"), "key's budget")):
        with pytest.raises(BudgetExceeded, match=whose):
            await submit(pool, "hello", caller=caller)
    assert await attempt(pool, BOB) == "completed"
    with pytest.raises(BudgetExceeded, match="workspace's budget") as refused:
        await submit(pool, "hello", caller=BOB)
    assert refused.value.renews_at == PeriodBudget.parse("1/month").period_at(now())[1]
    assert await attempt(pool, Caller("ada", "elsewhere")) == "completed"


async def test_a_run_fails_at_the_request_that_its_budget_no_longer_allows(open_pool):
    agents = {"desk": {"model": model("desk")}, "boss": {"model": model("boss"), "workers": ["desk"]}}
    pool = await open_pool(manifest=manifest({"per_user": "0.02/day"}, agents=agents), db="memory")
    assert await attempt(pool, ADA, script(boss=[Call("ask_desk", prompt="hi")]), "boss") == "budget_exceeded"
    assert await usage(pool, "user", "requests", "cost") == {"ada": (2, 2 * CENT)}


async def test_a_new_budget_counts_the_period_so_far_and_a_repeated_request_gets_its_run(open_pool):
    pool = await open_pool(manifest=manifest(), db="memory")
    assert await attempt(pool, ADA, idempotency_key="first") == "completed"
    await pool.reload(manifest({"per_user": "0.01/day"}))
    assert await attempt(pool, ADA) == "budget_exceeded"
    assert await attempt(pool, ADA, idempotency_key="first") == "completed"


async def test_a_budget_renews(open_pool, monkeypatch):
    pool = await open_pool(manifest=manifest({"per_user": "0.01/day"}), db="memory")
    assert [await attempt(pool, ADA) for _ in range(2)] == ["completed", "budget_exceeded"]
    monkeypatch.setattr("agentpool.store.balances.now", lambda: PeriodBudget.parse("1/day").period_at(now())[1])
    assert await attempt(pool, ADA) == "completed"


@pytest.mark.sample("new_store")
async def test_notices_go_out_once_at_80_and_at_100_percent(open_pool, store):
    with receiving() as receiver:
        notify = [{"webhook": f"{receiver.url}/{kind}", "format": kind} for kind in ("json", "slack")]
        config = manifest({"per_user": "0.1/day", "notify": notify})
        pools = [await open_pool(manifest=config, db=store.url) for _ in range(2)]
        await asyncio.gather(*(attempt(pools[n % 2], ADA) for n in range(12)))
        async with pools[0].service.outbox.running():
            await async_wait_until(lambda: len(receiver.posts["json"]) == 2 and receiver.posts["slack"])
    told = [
        (post.body["event"], post.body["scope"], post.body["name"], post.body["spent"])
        for post in receiver.posts["json"]
    ]
    assert told == [("budget_warning", "user", "ada", 0.08), ("budget_exceeded", "user", "ada", 0.1)]
    assert receiver.posts["slack"][0].body["text"].startswith("The user ada in default has spent 80%")


@pytest.mark.parametrize(
    "limited",
    [
        {"limits": {"budgets": {"per_workspace": "5/day"}}},
        {"server": {"auth": {"api_keys": [{"key": "k" * 32, "user": "ada", "budget": "5/day"}]}}},
    ],
    ids=["workspace", "key"],
)
def test_a_budget_over_a_model_without_a_price_is_an_error_at_load(limited):
    with pytest.raises(ManifestError, match="cannot be kept, because no price is known for 'openai:house'"):
        AgentPool({"agents": {"desk": {"model": UNPRICED}}, **limited}, db="memory")


def test_a_budget_over_an_embedder_without_a_price_is_an_error_at_load(tmp_path):
    def config(embedder):
        return manifest({"per_user": "5/day"}, knowledge={"book": {"paths": [str(tmp_path)], "embedder": embedder}})

    with pytest.raises(ManifestError, match="no price is known for 'openai:house'; give the embedder a 'price'"):
        AgentPool(config(UNPRICED), db="memory")
    for priced in ({**UNPRICED, "price": 0}, {**UNPRICED, "identifier": "openai:text-embedding-3-small"}):
        AgentPool(config(priced), db="memory")


@pytest.mark.parametrize(("max_tokens", "dollars", "warns"), [(None, 500, True), (None, 5000, False), (5, 500, False)])
def test_a_budget_that_would_make_requests_queue_gets_a_warning(caplog, max_tokens, dollars, warns):
    agents = {"desk": {"model": model("desk", max_tokens=max_tokens)}}
    AgentPool(manifest({"per_user": f"{dollars}/day"}, agents=agents), db="memory")
    assert ("reserves up to $262.14 of a budget" in caplog.text) == warns


async def test_a_later_keys_budget_refuses_a_model_without_a_price(open_pool, upstream):
    pool = await open_pool(manifest={"agents": {"desk": {"model": UNPRICED}}}, db="memory")
    assert await attempt(pool, Caller("ada", key_id="key_1", budget="5/day"), prompt := script()) == "misconfigured"
    assert upstream.requests_for(prompt) == []
    assert await attempt(pool, ADA) == "completed"
    assert await usage(pool, "user", "cost", "unpriced_requests") == {"ada": (0, 1)}


@pytest.mark.soak
async def test_an_acp_program_is_charged_what_it_reports_even_if_it_is_cancelled(tmp_path, upstream):
    async with serving(tmp_path, {"desk": desk()}, limits={"budgets": {"per_user": "0.4/day"}}) as pool:
        run = await submit(pool, script(Call("spend", total=0.25), Hold()))
        await records_of(pool, run, until=TextDelta)
        await pool.service.runs.cancel(LOCAL, run.id)
        endings = await asyncio.gather(*(attempt(pool, LOCAL, script(Call("spend", total=0.25))) for _ in range(3)))
        assert Counter(endings) == {"completed": 1, "budget_exceeded": 2}
        assert await usage(pool, "agent", "cost") == {"desk": (0.5,)}


@pytest.mark.slow
async def test_a_trigger_is_charged_and_reports_a_spent_budget_instead_of_firing_late(caplog):
    trigger = {"type": "time", "name": "often", "schedule": FREQUENT, "prompt": "Check"}
    config = manifest({"per_workspace": "0.01/day"}, agents={"desk": {"model": model("desk"), "triggers": [trigger]}})
    async with served(config) as pool:
        await async_wait_until(lambda: "started no run. This workspace's budget" in caplog.text)
        assert await usage(pool, "agent", "cost") == {"desk": (CENT,)}


async def test_a_missed_heartbeat_alone_frees_no_reservation(open_pool, store):
    """After an outage every heartbeat is old. Only maintenance knows how long to wait for the next."""
    pool = await open_pool(db=store.url)
    database, accounts = pool.get_context().storage, balances.accounts_of(pool.manifest.limits.budgets, ADA)

    def reserve_twice(connection):
        balances.reserve(connection, "first", "silent process", accounts, None)
        return [balances.reserve(connection, "second", "other process", accounts, None) for _ in range(2)]

    assert await database.write(reserve_twice) == accounts * 2
    assert await attempt(pool, ADA) == "completed"


async def test_requests_whose_reservations_lapsed_are_charged_and_none_follows_them(open_pool, upstream):
    pool = await open_pool()
    prompt, database = script(hold := Hold()), pool.get_context().storage
    frozen = [await submit(pool, prompt, caller=ADA) for _ in range(2)]
    await async_wait_until(lambda: len(upstream.requests_for(prompt)) == 2)
    await database.write(lambda connection: connection.execute(schema.reservations.delete()))
    assert [await attempt(pool, ADA) for _ in range(4)] == [*["completed"] * 3, "budget_exceeded"]
    upstream.release(hold)
    for run in frozen:
        await outcome_of(pool, run)
    assert await usage(pool, "user", "cost", caller=ADA) == {"ada": (pytest.approx(5 * CENT),)}
    assert await attempt(pool, ADA) == "budget_exceeded"
