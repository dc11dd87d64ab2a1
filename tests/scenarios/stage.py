"""One daemon with the drivers that are connected to it, and what the scenarios check behind the drivers' backs."""

import asyncio
import os
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.scenarios.driver import Approval, discover
from tests.support import shop
from tests.support.upstream import Call, Say, script, text_of

DRIVERS = discover()
SECOND_VARIANTS = {"a2a-rest", "acp", "anthropic-whole", "chat-whole", "mcp-handshake", "responses-whole"}
ONE_FOR_EACH_PROTOCOL = [name for name in DRIVERS if name not in SECOND_VARIANTS]
A_FEW = ["chat-streamed", "acp-socket", "a2a-jsonrpc"]


def on_drivers(sample):
    """Runs a test on these drivers, and with `--soak` on all."""
    params = [pytest.param(name, marks=[] if name in sample else [pytest.mark.soak]) for name in DRIVERS]
    return pytest.mark.parametrize("driver", params, indirect=True)


def all_in_soak(sample):
    """The names of the drivers to use, for a fixture that serves them all at once."""
    return list(DRIVERS) if "AGENTPOOL_TEST_SOAK" in os.environ else sample


on_each_protocol = on_drivers(ONE_FOR_EACH_PROTOCOL)


def on_a_few(test):
    """For what the core does alike for every protocol. The three protocols differ from test to test."""
    return pytest.mark.sample("driver", size=3)(on_each_protocol(test))


def selected(session):
    """The tests of this pytest session that will run on a backend."""
    return [item for item in session.items if is_on_a_backend(item) and not item.get_closest_marker("skip")]


def is_on_a_backend(item):
    return item.path.parent == Path(__file__).parent and "backend" in item.fixturenames


def unique():
    return f"x{uuid.uuid4().hex}"


@dataclass(frozen=True)
class Refund:
    """A turn that waits for leave to refund an order."""

    node: str
    session: str
    approval: Approval
    prompt: str

    @property
    def order(self):
        return self.approval.arguments["order_id"]

    @property
    def result(self):
        return f"refunded order {self.order}"

    async def answer_on(self, driver, *, approved=True):
        return await driver.answer(self.node, self.session, self.approval, approved=approved)


class Stage:
    def __init__(self, daemon, upstream, rest):
        self.daemon = daemon
        self._rest = rest
        self._upstream = upstream
        self._drivers = {}
        self._connections = []
        self._leaving = asyncio.Event()

    async def driver(self, name):
        """Connected on first use, in a task of its own: a client's cancel scopes must not reach the tests."""
        if name not in self._drivers:
            self._drivers[name] = connected = asyncio.get_running_loop().create_future()
            self._connections.append(asyncio.create_task(self._hold(name, connected)))
        return await self._drivers[name]

    async def disconnect(self):
        connections, self._connections, self._drivers = self._connections, [], {}
        self._leaving.set()
        endings = await asyncio.gather(*connections, return_exceptions=True)
        self._leaving.clear()
        if errors := [ending for ending in endings if ending]:
            raise BaseExceptionGroup("drivers did not end quietly", errors)

    async def crash(self):
        """Kill the daemon and start it again. Every client starts afresh too."""
        self.daemon.kill()
        try:
            await self.disconnect()
        finally:
            self.daemon.restart()

    async def raise_refund(self, driver, node, session=None):
        order = uuid.uuid4().int % 10**9
        prompt = script(desk=[Call("refund", order_id=order), Say("{result}")])
        outcome = await driver.send(node, prompt, session)
        assert outcome.status == "waiting", outcome
        [shown], [stored] = outcome.approvals, await self.approvals(outcome.session)
        assert (shown.tool, shown.arguments) == ("refund", {"order_id": order})
        assert shown.id in (None, stored["id"])
        refund = Refund(node, outcome.session, Approval(shown.tool, shown.arguments, stored["id"]), prompt)
        assert self.times_run(refund) == 0
        return refund

    def times_run(self, refund):
        return shop.ledger(self.daemon.folder).count(f"refund {refund.order}")

    def has_started(self, key):
        """Whether the slow tool has been called with this key."""
        return f"started {key}" in shop.ledger(self.daemon.folder)

    def seen_with(self, prompt):
        """The conversation that the model was last given for this prompt, as pairs of role and text."""
        messages = self._upstream.requests_for(prompt)[-1].messages
        return [(message["role"], text_of(message)) for message in messages if message["role"] != "system"]

    async def approvals(self, session):
        return await self._list("approvals", session_id=session)

    async def runs(self, session):
        """The oldest first."""
        return (await self._list("runs", session_id=session))[::-1]

    async def statuses(self, session):
        return [run["status"] for run in await self.runs(session)]

    async def session_id(self, session):
        return (await self._get(f"sessions/{session}"))["id"]

    async def stored(self, session):
        """The session's transcript, as pairs of role and text."""
        messages = await self.messages(session)
        return [(message["role"], "".join(part.get("text", "") for part in message["parts"])) for message in messages]

    async def messages(self, session):
        return await self._list(f"sessions/{session}/messages")

    async def _list(self, path, **filters):
        return (await self._get(path, limit=500, **filters))["items"]

    async def _get(self, path, **params):
        return (await self._rest.get(path, params=params)).raise_for_status().json()

    async def _hold(self, name, connected):
        try:
            driver = DRIVERS[name](self.daemon)
            async with driver.connect():
                connected.set_result(driver)
                await self._leaving.wait()
        except BaseException as error:
            if connected.done():
                raise
            connected.set_exception(error)
