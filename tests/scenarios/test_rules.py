"""Approval rules and their notices, across a kill."""

import asyncio
import itertools
import json

import httpx2
import pytest

from tests.automation.receiver import receiving
from tests.scenarios.backend import manifest_of, model
from tests.scenarios.driver import Approval
from tests.scenarios.drivers.slack import with_slack
from tests.scenarios.stage import A_FEW, Stage, all_in_soak
from tests.support import shop
from tests.support.daemon import DEADLINE, Daemon, async_wait_until, write_manifest
from tests.support.replicas import Replicas, replicas_for
from tests.support.upstream import Call, Say, script

pytestmark = pytest.mark.slow

NAMES = all_in_soak(A_FEW)
RULES = [
    {"when": "args.order_id >= 3000", "then": "deny", "reason": "That one goes through accounting."},
    {"when": "args.order_id >= 2000", "then": "ask", "reason": "It is an old order."},
    {"then": "allow"},
]
ALLOWED, ASKED, DENIED = (itertools.count(start) for start in (1000, 2000, 3000))


@pytest.fixture(scope="module")
def receiver():
    with receiving() as receiver:
        receiver.answers["waits"] += [(503, {})] * 100
        yield receiver


@pytest.fixture(scope="module")
def daemon(request, upstream, receiver, tmp_path_factory):
    folder, manifest = tmp_path_factory.mktemp("rules"), manifest_of([])
    manifest["agents"]["till"] = {"model": model("desk"), "tools": [{"import_path": "shop.refund", "approval": RULES}]}
    manifest["approvals"] = {"notify": [{"webhook": f"{receiver.url}/waits"}]}
    manifest = with_slack(manifest)
    if request.config.option.postgres:
        served = replicas_for(folder, manifest, request.getfixturevalue("postgres"))
    else:
        served = Daemon(write_manifest(folder, json.dumps(manifest)))
    with served as daemon:
        yield daemon


@pytest.fixture(scope="module")
async def stage(daemon, upstream):
    async with httpx2.AsyncClient(base_url=f"{daemon.url}/api/v1", timeout=DEADLINE) as rest:
        stage = Stage(daemon, upstream, rest)
        yield stage
        await stage.disconnect()


@pytest.fixture(scope="module")
async def left_waiting(stage, receiver):
    """For each driver, a turn that had one call allowed, one denied and one asked about when the daemon was killed."""

    async def begin(name):
        orders = next(ALLOWED), next(DENIED), next(ASKED)
        calls = [Call("refund", order_id=str(order)) for order in orders]  # as text, which the rules see as numbers
        outcome = await (await stage.driver(name)).send("till", script(*calls, Say("{result}")))
        assert outcome.status == "waiting", outcome
        [approval] = await stage.approvals(outcome.session)
        return orders, outcome.session, approval

    tasks = {name: asyncio.create_task(begin(name)) for name in NAMES}
    await asyncio.gather(*tasks.values(), return_exceptions=True)
    await async_wait_until(lambda: receiver.posts["waits"])
    stage.daemon.kill()
    receiver.settle()
    del receiver.answers["waits"], receiver.posts["waits"]  # while nothing can be posted
    await stage.crash()
    return tasks


def times_run(stage, *orders):
    return [shop.ledger(stage.daemon.folder).count(f"refund {order}") for order in orders]


@pytest.mark.parametrize("name", NAMES)
async def test_a_call_is_allowed_denied_or_asked_about_across_a_kill(left_waiting, stage, name):
    orders, session, stored = left_waiting[name].result()
    assert (times_run(stage, *orders), stored["reason"]) == ([1, 0, 0], "It is an old order.")
    approval = Approval("refund", stored["arguments"], stored["id"])
    outcome = await (await stage.driver(name)).answer("till", session, approval, approved=True)
    assert (outcome.status, outcome.text) == ("completed", f"refunded order {orders[2]}"), outcome
    assert times_run(stage, *orders) == [1, 0, 1]
    parts = [part for message in await stage.messages(session) for part in message["parts"]]
    results = [part for part in parts if part["type"] == "tool_result"]
    assert [result["outcome"] for result in results] == ["success", "rejected", "success"]
    assert "goes through accounting" in results[1]["content"]


async def test_the_approvers_are_told_once_of_each_approval(left_waiting, stage, receiver):
    ids = sorted(task.result()[2]["id"] for task in left_waiting.values())
    await async_wait_until(lambda: len(receiver.posts["waits"]) >= len(ids))
    notices = [post.body for post in receiver.posts["waits"]]
    assert sorted(notice["interrupt_id"] for notice in notices) == ids
    addresses = [daemon.url for daemon in stage.daemon] if isinstance(stage.daemon, Replicas) else [stage.daemon.url]
    for notice in notices:
        assert notice["url"] in [f"{address}/studio/inbox/{notice['interrupt_id']}" for address in addresses]
