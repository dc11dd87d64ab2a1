"""A long-lived Node process that takes commands through `node/commands.mjs`. Any `console.warn` fails the test."""

import asyncio
import json
import uuid
from contextlib import asynccontextmanager

from tests.support.daemon import DEADLINE, child_env
from tests.support.programs import NODE, NODE_FOLDER, require


class NodeClient:
    def __init__(self, process):
        self._process = process
        self._replies = {}

    async def ask(self, **command):
        reply = self._replies[key := uuid.uuid4().hex] = asyncio.get_running_loop().create_future()
        self._process.stdin.write(json.dumps({"id": key, **command}).encode() + b"\n")
        answer = await asyncio.wait_for(asyncio.shield(reply), DEADLINE)
        assert answer.pop("warnings") == []
        return answer

    async def listen(self):
        async for line in self._process.stdout:
            answer = json.loads(line)
            self._replies.pop(answer.pop("id")).set_result(answer)


@asynccontextmanager
async def start_node(script, *args):
    require(NODE_FOLDER / "node_modules" / ".bin" / "conformance", "scripts/test installs the npm clients")
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE, "limit": 2**26}
    process = await asyncio.create_subprocess_exec(NODE, NODE_FOLDER / script, *args, env=child_env(), **pipes)
    client = NodeClient(process)
    listening = asyncio.create_task(client.listen())
    try:
        yield client
    finally:
        process.stdin.close()
        await listening
        await process.wait()
