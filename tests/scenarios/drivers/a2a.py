"""A2A, through the Python SDK's client: streaming on one binding, and waiting on the other."""

from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from a2a.client import A2AClientError
from a2a.types import CancelTaskRequest, ListTasksRequest, TaskState
from a2a.utils.errors import InvalidRequestError

from tests.protocols.a2a.client import answer_of, assemble, connect, content_of, data, request, state_of
from tests.scenarios.driver import Approval, Driver, Outcome

STATUSES = {"input_required": "waiting", "canceled": "cancelled"}


class A2a(Driver):
    def __init__(self, daemon, *, binding, streaming):
        super().__init__(daemon)
        self._open = partial(connect, daemon, binding=binding, streaming=streaming)
        self._clients = {}

    @asynccontextmanager
    async def connect(self):
        async with AsyncExitStack() as self._stack:
            yield
        self._clients.clear()

    async def send(self, node, prompt, session=None):
        try:
            return await self._send(node, request(prompt, context=session))
        except (A2AClientError, InvalidRequestError) as error:
            return Outcome("failed", error=str(error))

    async def answer(self, node, session, approval, *, approved):
        waiting = ListTasksRequest(context_id=session, status=TaskState.TASK_STATE_INPUT_REQUIRED)
        [task] = (await (await self._client(node)).list_tasks(waiting)).tasks
        return await self._send(node, request(data({"id": approval.id, "approved": approved}), task=task.id))

    async def send_and_cancel(self, node, prompt, session, under_way):
        client = await self._client(node)
        responses = client.send_message(request(prompt, context=session, return_immediately=True))
        first = await anext(responses)
        await under_way()
        cancelled = await client.cancel_task(CancelTaskRequest(id=first.task.id))
        rest = [response async for response in responses]
        return _outcome(assemble([first, *rest]) if rest else cancelled)

    async def _send(self, node, message):
        return _outcome(assemble([response async for response in (await self._client(node)).send_message(message)]))

    async def _client(self, node):
        if node not in self._clients:
            self._clients[node] = await self._stack.enter_async_context(self._open(node))
        return self._clients[node]


def _outcome(task):
    files = tuple(part.raw for artifact in task.artifacts[1:] for part in artifact.parts)
    del task.artifacts[1:]
    status, said = STATUSES.get(state_of(task), state_of(task)), content_of(task.status.message.parts)
    asked = said[1]["interrupts"] if status == "waiting" else ()
    return Outcome(
        status,
        task.context_id,
        text=answer_of(task) if status == "completed" else "",
        approvals=tuple(Approval(approval["tool"], approval["arguments"], approval["id"]) for approval in asked),
        error=said[0] if status == "failed" else "",
        files=files,
    )


DRIVERS = {
    "a2a-jsonrpc": partial(A2a, binding="JSONRPC", streaming=True),
    "a2a-rest": partial(A2a, binding="HTTP+JSON", streaming=False),
}
