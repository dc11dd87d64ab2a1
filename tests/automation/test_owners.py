"""A stored schedule, as its owner's access changes."""

import pytest

from agentpool import AgentPool
from agentpool.automation.targets import credential_problem
from agentpool.manifest.stored_agents import AgentDefinition
from agentpool.requests import Caller
from tests.automation.pools import FREQUENT, alert, ended, executions, manifest, me, served, skipped
from tests.support.daemon import async_wait_until

BOB = {"key": "key-of-bob", "user": "bob"}
ANN = {"key": "key-of-ann", "user": "ann"}


def guarded(upstream, *keys, **auth):
    server = {"drain_timeout": 0, "allow_private_urls": True, "auth": {"api_keys": [BOB, *keys], **auth}}
    return manifest(upstream, desk={}) | {"server": server, "stored_agents": {"min_interval": 0.1}}


async def test_a_schedule_stops_and_reports_it_while_its_owner_has_no_key(upstream, receiver):
    schedule = {"cron": FREQUENT, "prompt": "Check."}
    definition = AgentDefinition(name="monitor", schedule=schedule, alert=alert(f"{receiver.url}/hook", cooldown=0))
    async with served(guarded(upstream, ANN)) as pool:
        saved = await pool.service.stored_agents.create(Caller("ann", prompt_version="of-that-request"), definition)
        await ended(pool, 1)

        await pool.reload(guarded(upstream))
        state = await skipped(pool, "ann, no longer has an API key")
        assert (state.stopped_because, state.next_run) == (state.skipped_because, None)
        count = len(await executions(pool))
        await async_wait_until(lambda: sum("API key" in post.body["text"] for post in receiver.posts["hook"]) > 1)
        assert len(await executions(pool)) == count
        assert await pool.service.stored_agents.get(me(pool), "monitor") == saved

        await pool.reload(guarded(upstream, ANN | {"key": "a-new-key"}))
        await ended(pool, count + 1)
        assert (await pool.service.triggers.states(me(pool), "monitor"))[0].stopped_because is None


@pytest.mark.parametrize(
    ("roles", "key", "may_run"),
    [
        ((), {"roles": ["admin"]}, True),
        (("basic",), {}, True),
        (("finance",), {"roles": ["finance"], "can_approve": False}, True),
        (("admin",), {}, False),
        ((), {"roles": ["basic"]}, False),
        ((), {"agents": ["desk"]}, False),
        ((), {"workspace": "elsewhere"}, False),
        ((), {"budget": "5/day"}, False),
    ],
)
async def test_the_owners_key_must_have_the_rights_that_were_saved(upstream, roles, key, may_run):
    config = guarded(upstream, ANN | key)
    config["agents"]["desk"]["model"]["price"] = {"input": 1, "output": 1}  # which a budget needs
    async with AgentPool(config, db="memory") as pool:
        assert (await credential_problem(pool.get_context(), Caller("ann", roles=roles)) is None) == may_run


async def test_the_local_user_and_users_with_a_jwt_need_no_key(upstream):
    async with AgentPool(guarded(upstream), db="memory") as keys_only:
        assert await credential_problem(keys_only.get_context(), keys_only.service.local_caller) is None
    jwt = {"secret": "s" * 32, "issuer": "us", "audience": "agentpool"}
    with_jwt = AgentPool(guarded(upstream, jwt=jwt), db="memory").get_context()
    assert await credential_problem(with_jwt, Caller("ann")) is None
