"""ACP through the official SDK: an editor whose own process shares the daemon's database, and one on its `/acp`.

REST stands in for two things that an editor is not offered: giving a new session an alias, and hearing of the end of
a turn that it found under way.
"""

import asyncio
import base64
import itertools
from contextlib import asynccontextmanager
from functools import partial

import acp
import httpx2

from tests.scenarios.driver import Approval, Driver, OpenCall, Outcome
from tests.support.acp_client import Session, connect_editor, start_editor
from tests.support.daemon import DEADLINE, async_wait_until
from tests.support.programs import NODE_FOLDER, require

_STATUSES = {"end_turn": "completed", "cancelled": "cancelled"}


class Acp(Driver):
    holds_questions = True

    def __init__(self, daemon, on_stdio):
        super().__init__(daemon)
        self._on_stdio = on_stdio

    @asynccontextmanager
    async def connect(self):
        require(NODE_FOLDER / "node_modules/.bin/conformance", "scripts/test installs the npm clients, with the schema")
        self._calls = {}
        try:
            async with (
                httpx2.AsyncClient(base_url=f"{self.daemon.url}/api/v1", timeout=DEADLINE) as self._rest,
                start_editor(self.daemon.config) if self._on_stdio else connect_editor(self.daemon) as self._editor,
            ):
                yield
        finally:  # only now, because to withdraw a prompt is to cancel its turn
            for call in self._calls.values():
                call.task.cancel()
            await asyncio.gather(*(call.task for call in self._calls.values()), return_exceptions=True)

    async def send(self, node, prompt, session=None):
        try:
            opened = await self._open(node, session)
        except acp.RequestError as error:
            return Outcome("failed", session, error=str(error))
        return await self._begin(opened, self._prompt(opened, prompt, len(opened.said()))).outcome()

    async def answer(self, node, session, approval, *, approved):
        call = self._calls.get(session)
        if call is None or call.task.done():
            call = await self._find_turn(session, approval)
            asked = await call.outcome()
            assert asked.approvals == (Approval(approval.tool, approval.arguments),), asked
        return await call.answer(approved)

    async def send_and_cancel(self, node, prompt, session, under_way):
        opened = await self._open(node, session)
        call = self._begin(opened, self._prompt(opened, prompt, len(opened.said())))
        await under_way()
        await opened.cancel()
        return await call.outcome()

    async def rest_of_turn(self, session):
        return await self._calls[session].task

    async def _open(self, node, name):
        if name in self._calls:
            session = Session(self._editor, name)
        elif name is None:
            session = await self._editor.new_session()
        else:
            if (await self._rest.get(f"/sessions/{name}")).status_code == 404:
                (await self._rest.post("/sessions", json={"alias": name})).raise_for_status()
            session = await self._editor.load_session(name)
        await session.choose("agent", node)
        return session

    async def _find_turn(self, name, approval):
        run_id = (await self._rest.get(f"/approvals/{approval.id}")).json()["run_id"]
        session = Session(self._editor, name)
        asked = len(session.questions())
        await self._editor.load_session(name)
        return self._begin(session, self._watch(session, run_id, len(session.said())), asked)

    def _begin(self, session, turn, asked=None):
        async def relay(first):
            for number in itertools.count(first):
                question = await session.question(number)
                tool = question.call.title.rpartition(": ")[2]
                approved = await call.ask(Approval(tool, question.call.raw_input))
                question.answer("allow_once" if approved else "reject_once")

        async def follow(relaying):
            try:
                return await turn
            finally:
                relaying.cancel()

        relaying = asyncio.create_task(relay(len(session.questions()) if asked is None else asked))
        call = self._calls[session.id] = OpenCall(session.id, follow(relaying))
        return call

    async def _prompt(self, session, prompt, shown):
        earlier = len(session.updates("agent_message_chunk"))
        try:
            reason = await session.prompt(prompt)
        except acp.RequestError as error:
            return Outcome("failed", session.id, error=str(error))
        blocks = [update["content"] for update in session.updates("agent_message_chunk")[earlier:]]
        files = tuple(base64.b64decode(block["resource"]["blob"]) for block in blocks if block["type"] == "resource")
        files += tuple(block["uri"] for block in blocks if block["type"] == "resource_link")
        return Outcome(_STATUSES[reason], session.id, session.said()[shown:], files=files)

    async def _watch(self, session, run_id, shown):
        async def ended():
            response = await self._rest.get(f"/runs/{run_id}")
            return response.json()["status"] in {"completed", "failed", "cancelled"} and response.json()

        run = await async_wait_until(ended)
        error = run["error"]["message"] if run["error"] else ""
        await async_wait_until(lambda: (run["output"] or error) in session.said()[shown:])
        return Outcome(run["status"], session.id, session.said()[shown:], error=error)


DRIVERS = {"acp": partial(Acp, on_stdio=True), "acp-socket": partial(Acp, on_stdio=False)}
