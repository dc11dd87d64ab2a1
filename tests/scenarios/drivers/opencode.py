"""OpenCode, as its terminal UI speaks it: a prompt that stays open, and questions that come on the event stream.

REST stands in for the one thing that OpenCode's clients cannot do: give a new session a name of their own.
"""

import asyncio
from contextlib import asynccontextmanager

from tests.protocols.opencode.client import connect, text_of
from tests.scenarios.driver import Approval, Driver, Outcome
from tests.support.daemon import async_wait_until


class OpenCode(Driver):
    holds_questions = True

    @asynccontextmanager
    async def connect(self):
        self._turns = {}
        async with connect(self.daemon) as self._client:
            try:
                yield
            finally:
                for turn in self._turns.values():
                    turn.cancel()
                await asyncio.gather(*self._turns.values(), return_exceptions=True)

    async def send(self, node, prompt, session=None):
        session = await self._open(session)
        asked = len(self._client.heard("permission.asked", session))
        self._turns[session] = asyncio.create_task(self._prompt(node, prompt, session))
        return await self._outcome(session, asked)

    async def answer(self, node, session, approval, *, approved):
        client, session = self._client, await self._open(session)
        request_id = approval.id.replace("int_", "per_")
        await async_wait_until(
            lambda: request_id in [asked["id"] for asked in client.heard("permission.asked", session)]
        )
        asked = len(client.heard("permission.asked", session))
        if session not in self._turns or self._turns[session].done():
            self._turns[session] = asyncio.create_task(self._watch(session, len(client.heard("session.idle", session))))
        await client.post(f"/permission/{request_id}/reply", {"reply": "once" if approved else "reject"})
        return await self._outcome(session, asked)

    async def send_and_cancel(self, node, prompt, session, under_way):
        session = await self._open(session)
        self._turns[session] = asyncio.create_task(self._prompt(node, prompt, session))
        await under_way()
        await self._client.post(f"/session/{session}/abort")
        return await self._turns[session]

    async def rest_of_turn(self, session):
        return await self._turns[await self._open(session)]

    async def _open(self, name):
        if name is None:
            return await self._client.new_session()
        if (await self._client.http.get(f"/session/{name}")).status_code == 404:
            created = await self._client.http.post(f"{self.daemon.url}/api/v1/sessions", json={"alias": name})
            created.raise_for_status()
        return (await self._client.get(f"/session/{name}"))["id"]

    async def _outcome(self, session, asked):
        turn = self._turns[session]
        await async_wait_until(lambda: turn.done() or self._client.heard("permission.asked", session)[asked:])
        if turn.done():
            return turn.result()
        approvals = (
            Approval(request["metadata"]["tool"], request["metadata"]["input"], request["id"].replace("per_", "int_"))
            for request in self._client.heard("permission.asked", session)[asked:]
        )
        return Outcome("waiting", session, approvals=tuple(approvals))

    async def _prompt(self, node, prompt, session):
        body = {"agent": node, "parts": [{"type": "text", "text": prompt}]}
        response = await self._client.http.post(f"/session/{session}/message", json=body)
        if response.is_error:
            return Outcome("failed", session, error=response.json()["data"]["message"])
        return _outcome_of(response.json())

    async def _watch(self, session, turns):
        await self._client.hear("session.idle", session, turns)
        return _outcome_of(self._client.shown(session)[-1])


def _outcome_of(message):
    session, error = message["info"]["sessionID"], message["info"].get("error")
    if error is None:
        return Outcome("completed", session, text_of(message))
    status = "cancelled" if error["name"] == "MessageAbortedError" else "failed"
    return Outcome(status, session, error=error["data"]["message"])


DRIVERS = {"opencode": OpenCode}
