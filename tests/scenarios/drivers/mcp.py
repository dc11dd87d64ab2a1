"""MCP over streamable HTTP, through the official client, in each protocol era.

A question does not say which call it belongs to, so each call has a client of its own. Nor does it name its session,
which REST looks up.
"""

import asyncio
import base64
import json
import re
from contextlib import asynccontextmanager
from functools import partial

import httpx2
from mcp import Client, MCPError
from mcp_types import ElicitResult

from tests.scenarios.driver import Approval, Driver, OpenCall, Outcome
from tests.support.daemon import DEADLINE

_LARGEST_READ = 700_000  # the client refuses a server-sent event of over 1 MiB
_QUESTION = re.compile(r"wants to run (?P<tool>\S+) with (?P<arguments>.*) \(approval (?P<id>\S+)\)")


class Mcp(Driver):
    def __init__(self, daemon, *, mode):
        super().__init__(daemon)
        self._mode = mode
        self.holds_questions = mode == "legacy"

    @asynccontextmanager
    async def connect(self):
        self._calls, self._asking = [], {}
        async with httpx2.AsyncClient(base_url=f"{self.daemon.url}/api/v1", timeout=DEADLINE) as self._rest:
            try:
                yield
            finally:
                for call in self._calls:
                    call.task.cancel()
                await asyncio.gather(*(call.task for call in self._calls), return_exceptions=True)

    async def send(self, node, prompt, session=None):
        return await self._begin(node, session, prompt=prompt).outcome()

    async def answer(self, node, session, approval, *, approved):
        if (call := self._asking.get(session)) is None or call.task.done():
            call = self._begin(node, session)
            asked = await call.outcome()
            assert asked.approvals == (approval,), asked
        return await call.answer(approved)

    async def rest_of_turn(self, session):
        return await self._asking[session].task

    def _begin(self, node, session, **arguments):
        async def elicit(context, params):
            asked = _QUESTION.search(params.message)
            call.session = session or (await self._rest.get(f"/approvals/{asked['id']}")).json()["session_id"]
            self._asking[call.session] = call
            approved = await call.ask(Approval(asked["tool"], json.loads(asked["arguments"]), asked["id"]))
            return ElicitResult(action="accept", content={"decision": "approve" if approved else "reject"})

        call = OpenCall(session, self._call(node, arguments | ({"session_id": session} if session else {}), elicit))
        self._calls.append(call)
        return call

    async def _call(self, node, arguments, elicit):
        async with Client(f"{self.daemon.url}/mcp", mode=self._mode, elicitation_callback=elicit) as client:
            try:
                result = await client.call_tool(node, arguments)
            except MCPError as error:
                return Outcome("failed", error=str(error))
            blobs = [block.resource.blob for block in result.content if block.type == "resource"]
            links = [block for block in result.content if block.type == "resource_link"]
            for link in (link for link in links if link.size <= _LARGEST_READ):
                blobs += [contents.blob for contents in (await client.read_resource(link.uri)).contents]
        run, text = result.structured_content or {"status": "failed", "session_id": None}, result.content[0].text
        if run["status"] == "refused":
            return Outcome("failed", error=text)
        files = (*map(base64.b64decode, blobs), *(x.description.split()[-1] for x in links if x.size > _LARGEST_READ))
        return Outcome(run["status"], run["session_id"], files=files, **{"error" if result.is_error else "text": text})


DRIVERS = {"mcp-handshake": partial(Mcp, mode="legacy"), "mcp-2026": partial(Mcp, mode="auto")}
