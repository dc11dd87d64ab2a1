"""The Vercel AI SDK's chat, which resends all that it has seen. Version 6 joins version 7 with `--soak`."""

import asyncio
import base64
import os
from contextlib import asynccontextmanager
from functools import partial

from tests.protocols.vercel.client import Chat, node_client
from tests.scenarios.driver import Approval, Driver, Outcome


class Vercel(Driver):
    def __init__(self, daemon, *, package):
        super().__init__(daemon)
        self._package = package
        self._chats = {}
        self._shown = {}

    @asynccontextmanager
    async def connect(self):
        async with node_client(self._package) as self._client:
            yield

    async def send(self, node, prompt, session=None):
        chat = self._chat(node, session)
        return self._outcome(chat, await chat.send(prompt))

    async def answer(self, node, session, approval, *, approved):
        chat = self._chat(node, session)
        if approval.id not in self._shown.get(chat.id, ()):
            await chat.load()
        return self._outcome(chat, await chat.answer(approval.id, approved))

    async def send_and_cancel(self, node, prompt, session, under_way):
        chat = self._chat(node, session)
        turn = asyncio.create_task(chat.send(prompt))
        await under_way()
        await chat.cancel()
        shown = await turn
        has_ended = shown.error or "usage" in shown.reply.get("metadata", {})
        return self._outcome(chat, shown) if has_ended else Outcome("cancelled", session)

    def _chat(self, node, session):
        chat = self._chats.get(session) or Chat(self._client, None, session)
        chat.http["api"] = f"{self.daemon.url}/vercel/{node}"
        return self._chats.setdefault(chat.id, chat)

    def _outcome(self, chat, shown):
        if shown.error:
            return Outcome("failed", chat.id, error=shown.error)
        asked = tuple(Approval(part["toolName"], part["input"], part["approval"]["id"]) for part in shown.approvals)
        self._shown[chat.id] = [approval.id for approval in asked]
        urls = [part["url"] for part in shown.parts("file")]
        files = tuple(base64.b64decode(url.partition(",")[2]) if url.startswith("data:") else url for url in urls)
        return Outcome("waiting" if asked else "completed", chat.id, shown.text, asked, files=files)


DRIVERS = {"vercel": partial(Vercel, package="ai")}
if "AGENTPOOL_TEST_SOAK" in os.environ:  # many cases use every driver at once, so a mark could not leave this one out
    DRIVERS["vercel-6"] = partial(Vercel, package="ai6")
