"""A client of OpenCode's API. With a `Contract`, it checks all that it receives against OpenCode's own document."""

import asyncio
import json
import re
from contextlib import asynccontextmanager, suppress

import httpx2
from jsonschema import Draft202012Validator

from tests.support.daemon import DEADLINE, async_wait_until


class Contract:
    def __init__(self, document):
        self._document = document
        schemas = document["components"]["schemas"]
        events = (schemas[choice["$ref"].rpartition("/")[2]] for choice in schemas["Event"]["anyOf"])
        self._events = {schema["properties"]["type"]["enum"][0]: schema for schema in events}

    def check_event(self, event):
        if event["type"] != "server.heartbeat":  # which the real server sends too, and does not describe
            self._check(self._events[event["type"]], event)

    def check_response(self, method, path, response):
        paths = self._document["paths"]
        matching = (known for known in paths if re.fullmatch(re.sub(r"\{\w+\}", "[^/]+", known), path))
        described = paths[path if path in paths else next(matching)][method.lower()]["responses"]
        if response.is_error:
            errors = ("NotFoundError", "BadRequestError", "PermissionNotFoundError", "QuestionNotFoundError")
            if response.status_code in (400, 404):
                self._check({"anyOf": [{"$ref": f"#/components/schemas/{name}"} for name in errors]}, response.json())
        elif content := described[str(response.status_code)].get("content"):
            self._check(content["application/json"]["schema"], response.json())

    def _check(self, schema, value):
        Draft202012Validator({**schema, "components": self._document["components"]}).validate(value)


class Client:
    def __init__(self, http, contract):
        self.http = http
        self.events = []
        self._contract = contract

    async def call(self, method, path, body=None, *, status=None, **params):
        """Return the response's JSON. It must be a success, or have the given `status`."""
        response = await self.http.request(method, path, json=body, params=params)
        assert response.status_code == status if status else response.is_success, response.text
        if self._contract:
            self._contract.check_response(method, path, response)
        return response.json() if response.content else None

    async def get(self, path, **options):
        return await self.call("GET", path, **options)

    async def post(self, path, body=None, **options):
        return await self.call("POST", path, body, **options)

    async def new_session(self, directory=None, **body):
        where = {"directory": str(directory)} if directory else {}
        return (await self.post("/session", body, **where))["id"]

    async def prompt(self, session, text, *parts, route="message", status=None, **body):
        body["parts"] = [{"type": "text", "text": text}, *parts]
        return await self.post(f"/session/{session}/{route}", body, status=status)

    async def start(self, session, text, **body):
        await self.prompt(session, text, route="prompt_async", **body)

    async def history(self, session):
        return await self.get(f"/session/{session}/message")

    def heard(self, kind, session):
        """The properties of a session's events of one type."""
        return [e["properties"] for e in self.events if e["type"] == kind and e["properties"]["sessionID"] == session]

    async def hear(self, kind, session, number=0):
        await async_wait_until(lambda: len(self.heard(kind, session)) > number)
        return self.heard(kind, session)[number]

    def shown(self, session):
        """The messages that the terminal UI would have made of the events, in its order."""
        infos, parts = {}, {}
        for kind, fields in ((event["type"], event["properties"]) for event in self.events):
            if fields.get("sessionID") != session:
                continue
            if kind == "message.updated":
                infos[fields["info"]["time"]["created"], fields["info"]["id"]] = fields["info"]
            elif kind == "message.removed":
                infos = {key: info for key, info in infos.items() if info["id"] != fields["messageID"]}
            elif kind == "message.part.updated":
                parts[fields["part"]["id"]] = dict(fields["part"])
            elif kind == "message.part.delta":
                parts[fields["partID"]]["text"] += fields["delta"]
        return [
            {"info": info, "parts": [part for _, part in sorted(parts.items()) if part["messageID"] == info["id"]]}
            for _, info in sorted(infos.items())
        ]

    async def listen(self, lines):
        with suppress(httpx2.TransportError):  # tests kill daemons
            async for line in lines:
                if line:
                    self.events.append(json.loads(line.removeprefix("data: "))["payload"])


@asynccontextmanager
async def connect(daemon, contract=None, headers=None):
    async with (
        httpx2.AsyncClient(base_url=f"{daemon.url}/opencode", timeout=DEADLINE, headers=headers) as http,
        http.stream("GET", "/global/event") as stream,
    ):
        client = Client(http, contract)
        listening = asyncio.create_task(client.listen(stream.aiter_lines(max_line_length=None)))
        try:
            await async_wait_until(lambda: client.events)
            yield client
        finally:
            listening.cancel()
            with suppress(asyncio.CancelledError):
                await listening
    for event in client.events if contract else ():
        contract.check_event(event)


def text_of(message):
    return "".join(part["text"] for part in message["parts"] if part["type"] == "text")


def tools_in(messages):
    return [part for message in messages for part in message["parts"] if part["type"] == "tool"]


def without_clocks(value):
    """Drop the start and end times, which are measured in a live stream but estimated in history."""
    if isinstance(value, list):
        return [without_clocks(item) for item in value]
    if isinstance(value, dict):
        return {key: without_clocks(item) for key, item in value.items() if key not in ("start", "end", "completed")}
    return value
