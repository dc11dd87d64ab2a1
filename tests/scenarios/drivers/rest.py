"""The REST API, through a plain HTTP client."""

from contextlib import asynccontextmanager

import httpx2

from tests.scenarios.driver import Approval, Driver, Outcome
from tests.support.daemon import DEADLINE


class Rest(Driver):
    @asynccontextmanager
    async def connect(self):
        async with httpx2.AsyncClient(base_url=f"{self.daemon.url}/api/v1", timeout=DEADLINE) as self._http:
            yield

    async def send(self, node, prompt, session=None):
        return _outcome(await self._invoke(node, prompt, session))

    async def answer(self, node, session, approval, *, approved):
        return _outcome(await self._http.post(f"/approvals/{approval.id}/{'approve' if approved else 'reject'}"))

    async def send_and_cancel(self, node, prompt, session, under_way):
        run = (await self._invoke(node, prompt, session, wait=False)).json()
        await under_way()
        return _outcome(await self._http.post(f"/runs/{run['run_id']}/cancel"))

    async def _invoke(self, node, prompt, session, *, wait=True):
        body = {"input": prompt, "session_id": session, "wait": wait}
        return await self._http.post(f"/agents/{node}/invoke", json=body)


def _outcome(response):
    body = response.json()
    if response.is_error:
        return Outcome("failed", error=body["detail"])
    return Outcome(
        body["status"],
        body["session_id"],
        text=body["output"] or "",
        approvals=tuple(Approval(asked["tool"], asked["arguments"], asked["id"]) for asked in body["approvals"]),
        error=body["error"]["message"] if body["error"] else "",
        files=tuple(str(response.url.join(f"/files/{file['id']}")) for file in body["files"]),
    )


DRIVERS = {"rest": Rest}
