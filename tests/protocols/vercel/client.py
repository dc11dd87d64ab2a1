"""The AI SDK's chat, which `useChat` wraps, in one long-lived Node process."""

import uuid
from dataclasses import dataclass

from tests.support.node_client import start_node


def node_client(package="ai"):
    """`ai` is version 7, and `ai6` version 6."""
    return start_node("vercel.mjs", package)


@dataclass(frozen=True)
class Shown:
    """What a chat holds after a call."""

    messages: list
    error: str | None
    client_calls: list
    """Those that were passed to `onToolCall`."""
    sends_by_itself: bool
    """Whether one of the SDK's rules for `sendAutomaticallyWhen` holds."""

    @property
    def reply(self):
        return self.messages[-1]

    def parts(self, kind):
        return [part for part in self.reply["parts"] if part["type"] == kind]

    @property
    def text(self):
        assert self.error is None, self.error
        return "\n\n".join(part["text"] for part in self.parts("text"))

    @property
    def approvals(self):
        return [part for part in self.parts("dynamic-tool") if part["state"] == "approval-requested"]


class Chat:
    """A page with one chat. A new instance with the same `id` is that page after a reload."""

    def __init__(self, client, api, id=None, **http):
        self.id = id or uuid.uuid4().hex
        self.http = {"api": api, **http}
        self._client = client
        self._key = uuid.uuid4().hex

    async def call(self, method, *args):
        return Shown(**await self._client.ask(key=self._key, chatId=self.id, http=self.http, method=method, args=args))

    async def send(self, text, **fields):
        return await self.call("sendMessage", {"text": text, **fields})

    async def load(self):
        return await self.call("load", self.http)

    async def cancel(self):
        return await self.call("cancel", self.http)

    async def answer(self, approval_id, approved=True, **fields):
        shown = await self.call("addToolApprovalResponse", {"id": approval_id, "approved": approved, **fields})
        if shown.sends_by_itself:
            shown = await self.call("sendMessage")
            assert shown.error or not shown.sends_by_itself, f"The client would send for ever: {shown}"
        return shown
