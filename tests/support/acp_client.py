"""An editor, on the official Python SDK.

    async with start_editor(config) as editor:      # with an `agentpool serve --protocol acp` process of its own
        session = await editor.new_session()
        await session.prompt("hello"); session.said(), session.calls(), session.updates()
        turn = session.start(prompt); (await session.question()).answer("allow_once"); await turn

`attach_editor(daemon)` goes through `agentpool attach`, and `connect_editor(daemon, scheme)` straight to `/acp`.
With `offers=EVERYTHING` it lends `editor.buffers`, runs `editor.terminals` and shows `editor.forms`.

`editor.agent` is the SDK's connection, and `editor.received` holds every message from the agent. Leaving the block
fails if anything that came was not a message that the protocol's schema allows, or if a traceback was logged.
"""

import asyncio
import json
import uuid
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import acp
import httpx2
from acp import schema
from acp.http.client import create_http_stream
from acp.ws.client import create_websocket_stream
from jsonschema import Draft202012Validator

from tests.support.daemon import DEADLINE, FORKS, async_wait_until, child_env
from tests.support.fork_server import AsyncForkedProcess
from tests.support.programs import NODE_FOLDER

SCHEMA = NODE_FOLDER / "node_modules/@agentclientprotocol/sdk/schema/v1/schema.json"
EVERYTHING = {
    "fs": {"readTextFile": True, "writeTextFile": True},
    "terminal": True,
    "elicitation": {"form": {}},
    "subagents": {},
}
IN_EDITOR = {"PLACE": "the editor"}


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
        elif not methods[message["id"]].startswith("_"):  # the schema leaves extensions open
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

    async def choose(self, option, value):
        """Return each option's value from now on."""
        chosen = await self.editor.agent.set_config_option(session_id=self.id, config_id=option, value=value)
        return {option.id: option.current_value for option in chosen.config_options}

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


@dataclass
class Terminal:
    process: asyncio.subprocess.Process
    output: asyncio.Task
    released: bool = False


class Editor:
    """Both the SDK's client and a tap on its transport, so that no message escapes the record."""

    def __init__(self, transport, folder):
        self.folder = folder
        self.received, self.sent, self.questions, self.forms = [], [], [], []
        self.buffers, self.terminals = {}, {}
        self._transport = transport
        self.agent = acp.connect_to_agent(self, self, use_unstable_protocol=True)  # or it refuses forms

    async def greet(self, offers):
        offered = schema.ClientCapabilities.model_validate(offers or {})
        greeting = self.agent.initialize(protocol_version=1, client_capabilities=offered)
        self.hello = await asyncio.wait_for(greeting, DEADLINE)

    async def new_session(self, *mcp_servers):
        created = await self.agent.new_session(cwd=str(self.folder), mcp_servers=list(mcp_servers))
        return Session(self, created.session_id)

    async def load_session(self, name, *mcp_servers):
        await self.agent.load_session(cwd=str(self.folder), session_id=name, mcp_servers=list(mcp_servers))
        return Session(self, name)

    def before_last_response(self):
        last = max(index for index, message in enumerate(self.received) if "method" not in message)
        return self.received[:last]

    async def session_update(self, **_):
        pass

    async def request_permission(self, session_id, tool_call, options, **_):
        self.questions.append(question := Question(session_id, tool_call, options))
        return schema.RequestPermissionResponse(outcome=await question.reply)

    async def create_elicitation(self, **_):
        self.forms.append(filled := asyncio.Future())
        return await filled

    async def read_text_file(self, path, **_):
        if Path(path) not in self.buffers:
            raise acp.RequestError.resource_not_found(path)
        return schema.ReadTextFileResponse(content=self.buffers[Path(path)])

    async def write_text_file(self, path, content, **_):
        if Path(path).suffix == ".locked":
            raise acp.RequestError(-32603, "The buffer is read-only")
        self.buffers[Path(path)] = content
        return schema.WriteTextFileResponse()

    async def create_terminal(self, command, args, cwd, **_):
        streams = {"stdin": asyncio.subprocess.DEVNULL, "stdout": asyncio.subprocess.PIPE}
        process = await asyncio.create_subprocess_exec(command, *args, cwd=cwd, env=child_env(IN_EDITOR), **streams)
        self.terminals[name := uuid.uuid4().hex] = Terminal(process, asyncio.create_task(process.stdout.read()))
        return schema.CreateTerminalResponse(terminal_id=name)

    async def wait_for_terminal_exit(self, terminal_id, **_):
        status = await self.terminals[terminal_id].process.wait()
        return schema.WaitForTerminalExitResponse(exit_code=status if status >= 0 else None)

    async def kill_terminal(self, terminal_id, **_):
        self.terminals[terminal_id].process.kill()
        await self.terminals[terminal_id].process.wait()
        return schema.KillTerminalResponse()

    async def terminal_output(self, terminal_id, **_):
        return schema.TerminalOutputResponse(
            output=(await self.terminals[terminal_id].output).decode(), truncated=False
        )

    async def release_terminal(self, terminal_id, **_):
        self.terminals[terminal_id].released = True
        return schema.ReleaseTerminalResponse()

    async def send(self, message):
        self.sent.append(message)
        await self._transport.send(message)

    async def receive(self):
        if message := await self._transport.receive():
            self.received.append(message)
        return message

    async def close(self):
        await self._transport.close()


class _Pipes:
    def __init__(self, process):
        self._process = process
        self.strays = []

    async def send(self, message):
        self._process.stdin.write(json.dumps(message).encode() + b"\n")

    async def receive(self):
        while line := await self._process.stdout.readline():
            try:
                return json.loads(line)
            except ValueError:
                self.strays.append(line)
        return None

    async def close(self):
        pass


class StdioEditor(Editor):
    def __init__(self, process, folder, log):
        super().__init__(pipes := _Pipes(process), folder)
        self.process = process
        self.strays = pipes.strays
        self._log = log

    @property
    def log(self):
        return self._log.read_text(encoding="utf-8", errors="replace")

    async def exchange(self, line):
        """Write a line as it is, and return the next response."""
        seen = len(self.received)
        self.process.stdin.write(line + b"\n")
        return (await async_wait_until(lambda: [m for m in self.received[seen:] if "method" not in m]))[0]

    async def leave(self):
        """Close the process's input, and return its exit status."""
        self.process.stdin.close()
        return await asyncio.wait_for(self.process.wait(), DEADLINE)


def start_editor(config, *args, **options):
    return _on_stdio(config.parent, "serve", str(config), "--protocol", "acp", *args, **options)


def attach_editor(daemon, *args, **options):
    return _on_stdio(daemon.folder, "attach", daemon.url, *args, **options)


@asynccontextmanager
async def connect_editor(daemon, scheme="ws", *, offers=None, headers=None):
    url = f"{scheme}://127.0.0.1:{daemon.port}/acp"
    async with AsyncExitStack() as stack:
        if scheme == "ws":
            transport = await create_websocket_stream(url, headers=headers)
        else:  # the SDK's own client needs HTTP/2 support
            http = await stack.enter_async_context(httpx2.AsyncClient(trust_env=False, timeout=DEADLINE))
            transport = create_http_stream(url, client=http, headers=headers)
        editor = Editor(transport, daemon.folder)
        stack.push_async_callback(editor.agent.close)
        await editor.greet(offers)
        yield editor
    check_messages(editor.received, editor.sent)


@asynccontextmanager
async def _on_stdio(folder, *args, env=None, offers=None):
    log = folder / f"acp-{uuid.uuid4().hex[:8]}.log"
    with log.open("wb") as stderr:
        process = await AsyncForkedProcess.start(
            FORKS, [*map(str, args)], env=child_env(env), cwd=folder.parent, stderr=stderr.fileno(), limit=2**26
        )
    editor = StdioEditor(process, folder, log)
    try:
        try:
            await editor.greet(offers)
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
