"""AG-UI, through `HttpAgent`, which resends all that it has seen of a thread."""

import asyncio
from contextlib import asynccontextmanager

from tests.protocols.agui.client import Agent, node_client, resolved
from tests.scenarios.driver import Approval, Driver, Outcome


class Agui(Driver):
    @asynccontextmanager
    async def connect(self):
        self._agents = {}
        async with node_client() as self._client:
            yield

    async def send(self, node, prompt, session=None):
        agent = self._agent(node, session)
        return _outcome(agent, await agent.run(prompt))

    async def answer(self, node, session, approval, *, approved):
        agent = self._agent(node, session)
        return _outcome(agent, await agent.run(resume=[resolved({"id": approval.id}, approved=approved)]))

    async def send_and_cancel(self, node, prompt, session, under_way):
        agent = self._agent(node, session)
        turn = asyncio.create_task(agent.run(prompt))
        await under_way()
        await agent.abort()
        seen = await turn
        # The client makes up an ending of its own for a run that it aborted.
        endings = [event.get("code") for event in seen.of("RUN_ERROR") + seen.of("RUN_FINISHED")]
        return Outcome("cancelled", session) if endings in ([], ["abort"]) else _outcome(agent, seen)

    def _agent(self, node, session):
        agent = self._agents.get(session) or Agent(self._client, None, session)
        agent.url = f"{self.daemon.url}/agui/{node}"
        return self._agents.setdefault(agent.thread, agent)


def _outcome(agent, seen):
    if seen.error or seen.outcome == "error":
        return Outcome("failed", agent.thread, error=seen.error or seen.last["message"])
    status = {"success": "completed", "interrupt": "waiting", "cancelled": "cancelled"}[seen.outcome]
    text = "".join(event["delta"] for event in seen.of("TEXT_MESSAGE_CONTENT") if "subagentRunId" not in event)
    asked = (Approval(i["metadata"]["tool"], i["metadata"]["arguments"], i["id"]) for i in seen.interrupts)
    return Outcome(status, agent.thread, text, tuple(asked))


DRIVERS = {"agui": Agui}
