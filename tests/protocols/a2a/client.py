"""What the tests of A2A share: a manifest, and ways to speak to the SDK's client and to read what it gives."""

import json
import uuid
from contextlib import asynccontextmanager

import httpx2
from a2a.client import ClientConfig, create_client
from a2a.types import Message, Part, Role, SendMessageRequest, TaskState
from google.protobuf.json_format import MessageToJson, ParseDict

from tests.support.daemon import DEADLINE

MANIFEST = """
default_agent: desk
model_variants:
  house: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}"}
responses:
  Verdict: {response_schema: {type: inline, fields: {ok: {type: bool}, score: {type: int}}}}
server: {drain_timeout: 0, allow_private_urls: true, max_body_size: 100kB}
agents:
  judge: {model: house, output_type: Verdict}
  desk:
    description: Answers questions about orders.
    model: house
    tools: [shop.find_order, {type: question}, {import_path: shop.refund, requires_confirmation: true}]
  clerk: {model: {identifier: "openai:clerk", base_url: "${UPSTREAM_URL}"}}
teams:
  office: {mode: sequential, members: [desk, clerk]}
"""


@asynccontextmanager
async def connect(daemon, node="desk", binding="JSONRPC", *, streaming=False, headers=None):
    async with httpx2.AsyncClient(timeout=DEADLINE, headers=headers) as http:
        config = ClientConfig(httpx_client=http, streaming=streaming, supported_protocol_bindings=[binding])
        yield await create_client(f"{daemon.url}/a2a/{node}", config)


def unique():
    return uuid.uuid4().hex


def data(value):
    return ParseDict({"data": value}, Part())


def request(*parts, task=None, context=None, id=None, **configuration):
    parts = [Part(text=part) if isinstance(part, str) else part for part in parts]
    message = Message(message_id=id or unique(), role=Role.ROLE_USER, parts=parts, task_id=task, context_id=context)
    return SendMessageRequest(message=message, configuration=configuration)


async def send(client, *parts, **options):
    """The task, from a client that does not stream."""
    [response] = [response async for response in client.send_message(request(*parts, **options))]
    return response.task


def state_of(task):
    return TaskState.Name(task.status.state).removeprefix("TASK_STATE_").lower()


def content_of(parts):
    return [
        part.text if part.HasField("text") else json.loads(MessageToJson(part.data), parse_float=_number)
        for part in parts
    ]


def _number(text):
    """This client holds every number as a float."""
    return int(float(text)) if float(text).is_integer() else float(text)


def answer_of(task):
    [artifact] = task.artifacts
    [content] = content_of(artifact.parts)
    return content


def assemble(responses):
    """The task that a stream's responses add up to, as the specification tells a client to join them."""
    first, *updates = responses
    task = first.task
    assert task.id, "a stream begins with its task"
    for response in updates:
        if response.HasField("status_update"):
            task.status.CopyFrom(response.status_update.status)
        elif (update := response.artifact_update).append:
            [artifact] = task.artifacts
            assert artifact.artifact_id == update.artifact.artifact_id
            artifact.parts[0].text += "".join(content_of(update.artifact.parts))
        else:
            if update.artifact.artifact_id == "answer":
                del task.artifacts[:]
            task.artifacts.append(update.artifact)
    return task
