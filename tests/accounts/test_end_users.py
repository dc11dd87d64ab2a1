"""A key that is marked for it names the end user of each request."""

import pytest

from agentpool import AgentPool, Caller, ManifestError
from tests.accounts.clients import note_of
from tests.security.test_authentication import token
from tests.store.databases import sql

CHAT = {"model": "desk", "messages": [{"role": "user", "content": "Hello"}]}


async def owners(shop):
    return sorted(session["user"] for session in await shop.boss.items("/sessions"))


async def test_an_end_user_owns_the_session_and_has_none_of_the_keys_roles(shop):
    ann, bob = shop.client("boss-key", "ann"), shop.client("boss-key", "bob")
    real = await shop.ann.invoke("Mine", session_id="chat")
    waiting = await ann.invoke(note_of("x"), 202, session_id="chat")
    me = await ann.get("/me")
    assert (me["user"], me["roles"]) == ("end-user:boss:ann", [])
    assert await owners(shop) == ["ann", "end-user:boss:ann"]
    await ann.post(f"/approvals/{waiting['approvals'][0]['id']}/approve", 403)
    await ann.get("/keys", 403)
    await ann.get(f"/sessions/{real['session_id']}", 404)
    for stranger in (bob, shop.ann):
        await stranger.get(f"/sessions/{waiting['session_id']}", 404)


async def test_openais_user_field_counts_only_for_a_marked_key(shop):
    site = shop.client((await shop.new_key("site", can_name_end_users=True))["key"])
    await site.post("/v1/chat/completions", **CHAT, user="one")
    first = await site.post("/v1/responses", model="desk", input="Hello", user="two")
    await site.post("/v1/responses", 404, model="desk", input="More", user="one", previous_response_id=first["id"])
    await site.post("/v1/chat/completions", **CHAT, user=None)
    await shop.bob.post("/v1/chat/completions", **CHAT, user="ann")
    await shop.bob.post("/v1/chat/completions", **CHAT, user=7)
    assert await owners(shop) == ["bob", "bob", "end-user:site:one", "end-user:site:two", "site"]


async def test_end_users_spend_is_their_own_and_counts_against_the_keys_budget(shop):
    made = await shop.new_key("site", can_name_end_users=True, budget="5/day")
    await shop.client(made["key"], "ann").invoke("Hello")
    charged = sql(shop.pool.service.database_file, 'SELECT "user", "key" FROM ledger')
    assert charged == [("end-user:site:ann", made["id"])]
    spent = await shop.new_key("site", can_name_end_users=True, budget="0/day")
    await shop.client(spent["key"], "ann").invoke("Hello", 429)


async def test_a_name_that_cannot_be_used_is_refused(shop):
    await shop.client("bob-key", "ann").get("/me", 403)
    for name in ("", "x" * 257, "é".encode("latin-1")):
        await shop.client("boss-key", name).get("/me", 400)
    for name in ("", 7, "a\nb"):
        await shop.boss.post("/v1/chat/completions", 400, **CHAT, user=name)
    await shop.client("boss-key", "ann").post("/v1/chat/completions", 400, **CHAT, user="bob")
    await shop.client("boss-key", "zoë".encode()).post("/v1/chat/completions", **CHAT, user="zoë")
    assert await owners(shop) == ["end-user:boss:zoë"]


async def test_no_other_credential_can_have_an_end_users_name(shop):
    await shop.client(token(sub="ann", workspace="shop")).get("/me")
    await shop.client(token(sub="end-user:boss:ann", workspace="shop")).get("/me", 401)
    with pytest.raises(ManifestError, match="may not start with 'end-user:'"):
        AgentPool({"server": {"auth": {"api_keys": [{"key": "k", "user": "end-user:boss:ann"}]}}})


def test_an_end_user_keeps_the_keys_limits_and_differs_from_other_keys_end_users():
    limits = {"agents": ("desk",), "can_approve": False, "budget": "5/day", "key_id": "key_1"}
    ann = Caller("a", "shop", ("admin", "basic"), can_name_end_users=True, **limits).for_end_user("b:c")
    assert (ann, ann.key_id) == (Caller("end-user:a:b:c", "shop", ("basic",), **limits), "key_1")
    assert Caller("a:b", can_name_end_users=True).for_end_user("c").user != ann.user
