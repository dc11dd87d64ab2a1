"""API keys that are made at run time."""

import asyncio
from contextlib import AsyncExitStack
from datetime import datetime, timedelta

import httpx2
import jwt
import pytest

from agentpool.accounts import keys
from agentpool.errors import Unavailable
from agentpool.messages import now
from agentpool.store import api_keys
from tests.accounts.clients import MANIFEST, Shop
from tests.security.team import JWT_SECRET
from tests.security.test_lost_access import assert_all_end, open_streams
from tests.support.daemon import async_wait_until
from tests.support.upstream import Hold, script


def in_days(days):
    return (now() + timedelta(days=days)).isoformat()


async def test_a_key_works_on_every_replica_until_it_is_revoked(either_shop, open_pool, store):
    one, other = either_shop, Shop(await open_pool(db=store.url))
    made = await one.new_key("carl", roles=["finance"], agents=["vault"], can_approve=False, budget="2/day")
    carl = other.client(made["key"])
    me = await carl.get("/me")
    assert (me["user"], me["workspace"], me["roles"], me["can_approve"]) == ("carl", "shop", ["finance"], False)
    assert [agent["name"] for agent in await carl.items("/agents")] == ["vault"]
    assert made["key"] not in str(store.sql("SELECT * FROM api_keys") + store.sql("SELECT * FROM audit"))

    [listed] = await other.boss.items("/keys")
    assert listed["last_used_at"] and listed == {k: v for k, v in made.items() if k != "key"} | {
        "last_used_at": listed["last_used_at"]
    }

    await one.boss.delete(f"/keys/{made['id']}")
    await carl.get("/me", 401)
    await one.client(made["key"]).get("/me", 401)
    await one.boss.delete(f"/keys/{made['id']}")
    assert await one.boss.items("/keys") == []
    assert (await one.boss.items("/keys", revoked=True))[0]["revoked_at"]
    entries = await one.boss.items("/audit", action="key")
    assert [(e["action"], e["actor"], e["target"]) for e in entries] == [
        ("key.revoked", "boss", made["id"]),
        ("key.created", "boss", made["id"]),
    ]


async def test_requests_share_one_query_and_one_write(shop, monkeypatch):
    carl, calls = shop.client((await shop.new_key("carl"))["key"]), []
    monkeypatch.setattr(keys, "MAX_STALENESS", 3600)
    monkeypatch.setattr(keys, "LAST_USE_DELAY", 0)
    for name in ("look_up", "record_uses"):
        real = getattr(api_keys, name)
        monkeypatch.setattr(api_keys, name, lambda *args, real=real: calls.append(real.__name__) or real(*args))
    await asyncio.gather(*(carl.get("/me") for _ in range(20)))
    await async_wait_until(lambda: "record_uses" in calls)
    await carl.get("/me")
    assert calls == ["look_up", "record_uses"]


async def test_a_key_expires(shop, monkeypatch):
    carl = shop.client((await shop.new_key("carl", expires_at=in_days(1)))["key"])
    await carl.get("/me")
    monkeypatch.setattr(api_keys, "now", lambda: now() + timedelta(days=2))
    await carl.get("/me", 401)


async def test_a_key_that_cannot_be_checked_is_not_accepted(shop, monkeypatch):
    carl = shop.client((await shop.new_key("carl"))["key"])
    await carl.get("/me")

    def fail(*_):
        raise Unavailable("The database is away.")

    monkeypatch.setattr(keys, "MAX_STALENESS", 0)
    monkeypatch.setattr(api_keys, "look_up", fail)
    await carl.get("/me", 503)
    await shop.ann.get("/me")


async def test_no_key_has_more_rights_than_its_maker(shop):
    for excess, named in [
        ({"roles": ["finance"]}, "finance"),
        ({"agents": ["desk", "vault"]}, "vault"),
        ({"can_approve": True}, "approve"),
        ({"can_name_end_users": True}, "end users"),
        ({"budget": "6/day"}, "5/day"),
        ({"budget": "100/month"}, "5/day"),
    ]:
        assert named in (await shop.deputy.post("/keys", 403, user="carl", **excess))["detail"]
    made = await shop.deputy.post("/keys", 201, user="carl", roles=["admin", "basic"], agents=None, budget=None)
    assert (made["agents"], made["can_approve"], made["budget"]) == (["desk"], False, "5/day")

    temporary = await shop.new_key("temp", roles=["admin"], expires_at=in_days(1))
    temp = shop.client(temporary["key"])
    await temp.post("/keys", 403, user="carl", expires_at=in_days(2))
    assert (await temp.post("/keys", 201, user="carl"))["expires_at"] == temporary["expires_at"]


async def test_the_keys_that_a_key_makes_spend_from_its_budget(shop):
    maker = await shop.new_key("maker", roles=["admin"], budget="0.000001/day")
    deputy = await shop.client(maker["key"]).post("/keys", 201, user="second", roles=["admin"])
    first, second = [await shop.client(deputy["key"]).post("/keys", 201, user=user) for user in ("carl", "dora")]
    await shop.client(first["key"]).invoke("Hello")
    for key in (second, deputy, maker):
        assert (await shop.client(key["key"]).invoke("Hello", 429))["code"] == "budget_exceeded"
    assert [budget["name"] for budget in await shop.client(second["key"]).items("/budgets")] == [second["id"]]
    assert [row["key"] for row in await shop.boss.items("/usage", group_by="key")] == [first["id"]]


async def test_a_key_with_roles_expires_with_its_makers_token(shop):
    expiry = now().replace(microsecond=0) + timedelta(hours=1)
    claims = {"iss": "us", "aud": "agentpool", "sub": "temp", "workspace": "shop", "roles": ["admin"]}
    temp = shop.client(jwt.encode({**claims, "exp": expiry}, JWT_SECRET))
    made = await temp.post("/keys", 201, user="temp", roles=["admin"])
    assert datetime.fromisoformat(made["expires_at"]) == expiry
    assert "token" in (await temp.post("/keys", 403, user="temp", roles=["admin"], expires_at=in_days(1)))["detail"]
    assert (await temp.post("/keys", 201, user="carl", roles=["basic"]))["expires_at"] is None
    await shop.client(jwt.encode({**claims, "exp": 10**30}, JWT_SECRET)).get("/me")


async def test_runs_that_wait_for_a_budget_which_is_then_spent_get_429(shop, upstream):
    carl = shop.client((await shop.new_key("carl", budget="0.000001/day"))["key"])
    await carl.invoke(prompt := script(hold := Hold()), 202, wait=False)
    await async_wait_until(lambda: upstream.requests_for(prompt))
    waiting = asyncio.create_task(carl.send("POST", "/agents/desk/invoke", 429, json={"input": "Hello"}))

    async def is_accepted():
        return len(await carl.items("/runs")) == 2

    await async_wait_until(is_accepted)
    upstream.release(hold)
    refusal = await waiting
    assert (refusal.json()["code"], "retry-after" in refusal.headers) == ("budget_exceeded", True)


async def test_only_an_admin_of_the_workspace_manages_its_keys(shop):
    made = await shop.new_key("ann")
    await shop.ann.post("/keys", 403, user="ann")
    await shop.ann.get("/keys", 403)
    await shop.ann.delete(f"/keys/{made['id']}", 403)
    assert await shop.rival.items("/keys") == []
    await shop.rival.delete(f"/keys/{made['id']}", 404)
    assert made["key"] not in (await shop.boss.delete(f"/keys/{made['key']}", 404)).text
    await shop.client(made["key"]).get("/me")


async def test_a_mistake_in_a_new_key_is_named(shop):
    for field, value in [
        ("user", " "),
        ("user", "a\0"),
        ("user", "end-user:boss:ann"),
        ("workspace", "elsewhere"),
        ("roles", "admin"),
        ("agents", ["dsek"]),
        ("budget", "5"),
        ("budget", ""),
        ("expires_at", in_days(-1)),
        ("expires_at", "9999-12-31T23:59:59-23:00"),
        ("expires_at", "tomorrow"),
    ]:
        assert field in (await shop.boss.post("/keys", 400, **{"user": "carl", field: value}))["detail"]
    assert await shop.boss.items("/keys") == []


async def test_stored_keys_can_be_switched_off(shop, config):
    made = await shop.new_key("carl")
    config.write_text(config.read_text().replace("  auth:\n", "  auth:\n    stored_keys: false\n"))
    await shop.pool.reload()
    await shop.client(made["key"]).get("/me", 401)
    await shop.boss.post("/keys", 409, user="carl")


async def test_a_schedule_stops_with_the_key_that_saved_it(shop):
    made = await shop.new_key("site", can_name_end_users=True)
    schedule = {"cron": "0 9 * * *", "prompt": "Report."}
    await shop.client(made["key"]).post("/agents", 201, name="own", schedule=schedule, status="active")
    await shop.client(made["key"], "eve").post("/agents", 201, name="eves", schedule=schedule, status="active")

    async def reasons():
        return [(await shop.boss.items(f"/agents/{name}/triggers"))[0]["stopped_because"] for name in ("own", "eves")]

    assert await reasons() == [None, None]
    await shop.boss.delete(f"/keys/{made['id']}")
    assert all("no longer has an API key" in reason for reason in await reasons())


@pytest.mark.soak
@pytest.mark.parametrize("on_postgres", [False, True], ids=["sqlite", "postgres"])
async def test_a_revocation_ends_every_stream_on_another_replica(start_daemon, request, on_postgres):
    database = ("--db", request.getfixturevalue("postgres").new_database()) if on_postgres else ()
    one = start_daemon(MANIFEST, *database)
    other = start_daemon(one.config, *database)
    async with AsyncExitStack() as stack:
        boss = httpx2.AsyncClient(base_url=f"{one.url}/api/v1", headers={"x-api-key": "boss-key"})
        await stack.enter_async_context(boss)
        kept, lost = [(await boss.post("/keys", json={"user": "carl"})).json() for _ in range(2)]
        lasting, ending = [await open_streams(other, made["key"], stack) for made in (kept, lost)]
        await boss.delete(f"/keys/{lost['id']}")
        await assert_all_end(ending)
        assert [name for name, task in lasting.items() if not task.cancel()] == []
