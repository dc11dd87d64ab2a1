"""An editor, on the official Python SDK, with a real `agentpool serve --protocol acp` process of its own.

    async with start_editor(config) as editor:
        session = await editor.new_session()
        await session.prompt("hello"); session.said(), session.calls(), session.updates()
        turn = session.start(prompt); (await session.question()).answer("allow_once"); await turn

`editor.agent` is the SDK's connection, and `editor.received` holds every message from the process. Leaving the block
fails if a line on stdout was not a message that the protocol's schema allows, or if a traceback was logged.
"""

import asyncio
import json
import uuid
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import cache

import acp
from acp import schema
from jsonschema import Draft202012Validator

from tests.support.daemon import AGENTPOOL, DEADLINE, async_wait_until, child_env
from tests.support.programs import NODE_FOLDER

SCHEMA = NODE_FOLDER / "node_modules/@agentclientprotocol/sdk/schema/v1/schema.json"


@cache
def _validator(method, response):
    """For the definition of one kind of message: the schema's root accepts nearly anything."""
    definitions = json.loads(SCHEMA.read_text(encoding="utf-8"))["$defs"]
    fitting = (n for n, d in definitions.items() if d.get("x-method") == method and n.endswith("Response") == response)
    return Draft202012Validator({"$defs": definitions, "$ref": f"#/$defs/{next(fitting) if method else 'Error'}"})


def check_messages(received, sent):
    """Validate what an agent wrote, given what its client did."""
    methods = {message["id"]: message["method"] for message in sent if "id" in message and "method" in message}
    for message in received:
        assert message["jsonrpc"] == "2.0"
        if "method" in message:
            _validator(message["method"], False).validate(message["params"])
        elif "error" in message:
            _validator(None, True).validate(message["error"])
        else:
            _validator(methods[message["id"]], True).validate(message["result"])


@dataclass
class Question:
    session_id: str
    call: schema.ToolCallUpdate
    options: list
    reply: asyncio.Future = field(default_factory=asyncio.Future)

    def answer(self, kind):
        option = next(option for option in self.options if option.kind == kind)
        self.reply.set_result(schema.AllowedOutcome(option_id=option.option_id))


@dataclass
class Session:
    editor: "Editor"
    id: str

    async def prompt(self, *blocks, **meta):
        """Send text or content blocks, and return the stop reason."""
        blocks = [schema.TextContentBlock(text=block) if isinstance(block, str) else block for block in blocks]
        async with asyncio.timeout(DEADLINE):
            return (await self.editor.agent.prompt(session_id=self.id, prompt=blocks, **meta)).stop_reason

    def start(self, *blocks):
        return asyncio.create_task(self.prompt(*blocks))

    async def cancel(self):
        await self.editor.agent.cancel(session_id=self.id)

    def questions(self):
        return [question for question in self.editor.questions if question.session_id == self.id]

    async def question(self, number=0):
        return (await async_wait_until(lambda: self.questions()[number:]))[0]

    def updates(self, *kinds, received=None):
        sent = [m["params"] for m in received or self.editor.received if m.get("method") == "session/update"]
        updates = [params["update"] for params in sent if params["sessionId"] == self.id]
        return [update for update in updates if not kinds or update["sessionUpdate"] in kinds]

    def said(self, kind="agent_message_chunk"):
        return "".join(update["content"].get("text", "") for update in self.updates(kind))

    def calls(self):
        """The tool calls as they now stand, by title. An update to one that was never announced is an error."""
        calls = {}
        for update in self.updates("tool_call", "tool_call_update"):
            if update["sessionUpdate"] == "tool_call":
                assert update["toolCallId"] not in calls, f"announced twice: {update}"
                calls[update["toolCallId"]] = {}
            calls[update["toolCallId"]].update(update)
        return {call["title"]: call for call in calls.values()}


class Editor:
    """Both the SDK's client and its transport, so that no line escapes the record."""

    def __init__(self, process, folder, log):
        self.process = process
        self.folder = folder
        self.received, self.sent, self.questions, self.strays = [], [], [], []
        self._log = log
        self.agent = acp.connect_to_agent(self, self)

    @property
    def log(self):
        return self._log.read_text(encoding="utf-8", errors="replace")

    async def new_session(self, *mcp_servers):
        created = await self.agent.new_session(cwd=str(self.folder), mcp_servers=list(mcp_servers))
        return Session(self, created.session_id)

    async def load_session(self, name, *mcp_servers):
        await self.agent.load_session(cwd=str(self.folder), session_id=name, mcp_servers=list(mcp_servers))
        return Session(self, name)

    def before_last_response(self):
        last = max(index for index, message in enumerate(self.received) if "method" not in message)
        return self.received[:last]

    async def exchange(self, line):
        """Write a line as it is, and return the next message."""
        seen = len(self.received)
        self.process.stdin.write(line + b"\n")
        return (await async_wait_until(lambda: self.received[seen:]))[0]

    async def leave(self):
        """Close the process's input, and return its exit status."""
        self.process.stdin.close()
        return await asyncio.wait_for(self.process.wait(), DEADLINE)

    async def session_update(self, **_):
        pass

    async def request_permission(self, session_id, tool_call, options, **_):
        self.questions.append(question := Question(session_id, tool_call, options))
        return schema.RequestPermissionResponse(outcome=await question.reply)

    async def send(self, message):
        self.sent.append(message)
        self.process.stdin.write(json.dumps(message).encode() + b"\n")

    async def receive(self):
        while line := await self.process.stdout.readline():
            try:
                self.received.append(json.loads(line))
                return self.received[-1]
            except ValueError:
                self.strays.append(line)
        return None

    async def close(self):
        pass


@asynccontextmanager
async def start_editor(config, *args, env=None):
    log = config.parent / f"acp-{uuid.uuid4().hex[:8]}.log"
    with log.open("wb") as stderr:
        process = await asyncio.create_subprocess_exec(
            *(AGENTPOOL, "serve", str(config), "--protocol", "acp", *args),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=stderr,
            env=child_env(env),
            cwd=config.parent.parent,
            limit=2**26,
        )
    editor = Editor(process, config.parent, log)
    try:
        try:
            editor.hello = await asyncio.wait_for(editor.agent.initialize(protocol_version=1), DEADLINE)
        except ConnectionError:
            raise AssertionError(f"the process did not start:\n{editor.log}") from None
        yield editor
        await editor.leave()
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        process.stdin.close()
        await process.wait()
        await editor.agent.close()
    assert not editor.strays
    assert "Traceback" not in editor.log, editor.log
    check_messages(editor.received, editor.sent)
