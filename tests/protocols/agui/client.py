"""The real `HttpAgent` of `@ag-ui/client`, in one long-lived Node process. Any `console.warn` fails the test."""

import uuid
from dataclasses import dataclass

from tests.support.node_client import start_node


def unique():
    return uuid.uuid4().hex


def user(content):
    return {"id": unique(), "role": "user", "content": content}


def resolved(interrupt, **payload):
    return {"interruptId": interrupt["id"], "status": "resolved", "payload": payload}


def cancelled(interrupt):
    return {"interruptId": interrupt["id"], "status": "cancelled"}


@dataclass(frozen=True)
class Seen:
    """The events of one `runAgent`, what it rejected with, and what the agent held afterwards."""

    events: list
    error: str | None
    messages: list
    state: object
    interrupts: list

    def of(self, kind):
        return [event for event in self.events if event["type"] == kind]

    @property
    def last(self):
        """The run's one terminal event."""
        assert self.error is None, self.error
        assert self.of("RUN_FINISHED") + self.of("RUN_ERROR") == self.events[-1:] != [], self.events
        return self.events[-1]

    @property
    def outcome(self):
        return self.last["outcome"]["type"] if self.last["type"] == "RUN_FINISHED" else "error"

    @property
    def answer(self):
        assert self.outcome == "success", self.last
        return [m for m in self.messages if m["role"] == "assistant" and "subagentRunId" not in m][-1]["content"]


class Agent:
    """One `HttpAgent`, which keeps its messages, state and open interrupts from run to run."""

    def __init__(self, client, url, thread=None):
        self.url = url
        self.thread = thread or unique()
        self._client = client
        self._key = unique()

    async def run(self, *add, messages=None, state=None, frames=None, **parameters):
        """Add messages (a string is the user's) and run. With `frames`, those are the response."""
        add = [user(message) if isinstance(message, str) else message for message in add]
        held = {"key": self._key, "url": self.url, "threadId": self.thread, "messages": messages, "state": state}
        seen = Seen(**await self._client.ask(**held, add=add, frames=frames, parameters=parameters))
        for event in seen.events:
            assert None not in event.values(), event
            assert event.get("delta") not in ("", []), event
        return seen

    async def abort(self):
        await self._client.ask(abort=self._key)


def node_client():
    return start_node("agui.mjs")
