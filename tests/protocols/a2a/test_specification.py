"""History, the card's caching and versions, media types and message ids, as A2A 1.0 has them."""

import httpx2
import pytest
from a2a.types import AgentCard, CancelTaskRequest, GetTaskRequest, Part, Role
from a2a.utils.errors import ContentTypeNotSupportedError, InvalidParamsError
from google.protobuf.json_format import ParseDict

from tests.protocols.a2a.client import answer_of, connect, content_of, data, send, state_of, unique
from tests.support.daemon import DEADLINE
from tests.support.upstream import Call, Say, script


def card(daemon, node="desk", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    url = f"{daemon.url}/a2a/{node}/.well-known/agent-card.json"
    return httpx2.get(url, headers=headers, timeout=DEADLINE, trust_env=False)


async def test_history_holds_each_question_and_answer_in_order(client):
    prompt = script(Call("refund", order_id=9001), Call("refund", order_id=9002), Say("Done."))
    first = await send(client, prompt)
    second = await send(client, "reject not this one", task=first.id, id=(answer_id := unique()))
    done = await send(client, data({"approved": False}), task=first.id)
    assert [message.role for message in done.history] == [Role.ROLE_USER, Role.ROLE_AGENT] * 2 + [Role.ROLE_USER]
    assert [content_of(m.parts) for m in done.history[::2]] == [
        [prompt],
        ["reject not this one"],
        [{"approved": False}],
    ]
    assert done.history[1::2] == [first.status.message, second.status.message]
    assert (done.history[2].message_id, second.history[:]) == (answer_id, done.history[:4])
    assert (await client.get_task(GetTaskRequest(id=done.id, history_length=2))).history[:] == done.history[-2:]


async def test_history_holds_every_part_and_a_question_that_was_never_answered(client):
    parts = [Part(text="read it"), Part(raw=b"a,b", media_type="text/csv; charset=utf-8", filename="a.csv"), data([1])]
    task = await send(client, *parts)
    assert (state_of(task), list(task.history[0].parts)) == ("completed", parts)
    waiting = await send(client, script(Call("refund", order_id=9003)))
    assert (await client.cancel_task(CancelTaskRequest(id=waiting.id))).history[1:] == [waiting.status.message]


GUARD = """
from agentpool import Refused

def guard(message, context):
    if "password" in message.text:
        raise Refused("No passwords.")
    return message.text.replace("4111", "****")
"""


async def test_history_holds_nothing_that_middleware_refused_or_rewrote(start_daemon):
    manifest = "middleware: [{before: guards.guard}]\nagents: {desk: {model: scripted}}"
    daemon = start_daemon(manifest, "--protocol", "a2a", files={"guards.py": GUARD})
    async with connect(daemon) as client:
        refused = await send(client, "my password", data({"is": "hunter2"}))
        rewritten = await send(client, "my card", data({"is": "4111"}))
        alone = await send(client, data({"card": "4111"}))
    assert (state_of(refused), refused.history[:]) == ("failed", [])
    assert content_of(rewritten.history[0].parts) == ['my card\n\n{"is": "****"}']
    assert content_of(alone.history[0].parts) == [{"card": "****"}]


async def test_a_task_that_is_returned_at_once_has_every_part_in_its_history(client):
    parts = [Part(text="hi", metadata={"a": "b"}), Part(url="data:text/plain;base64,aGk="), data({"n": 1})]
    task = await send(client, *parts, return_immediately=True)
    assert list(task.history[0].parts) == parts
    assert list((await send(client, *parts)).history[0].parts) == parts


def test_a_card_can_be_revalidated(daemon):
    etag, modified = (card(daemon).headers[name] for name in ("etag", "last-modified"))
    for condition in ({"if_none_match": f'"other", W/{etag}'}, {"if_modified_since": modified}):
        again = card(daemon, **condition)
        assert (again.status_code, again.content, again.headers["etag"]) == (304, b"", etag)
    assert card(daemon, "clerk", if_none_match=etag, if_modified_since=modified).status_code == 200


def test_a_client_of_version_1_gets_a_card_without_the_old_fields(daemon):
    old, new = card(daemon), card(daemon, a2a_version="1.0")
    assert ParseDict(new.json(), AgentCard()).name == "desk"  # it refuses unknown fields
    assert {"url", "preferredTransport", "protocolVersion"} <= old.json().keys() - new.json().keys()
    assert ("A2A-Version" in new.headers["vary"], new.headers["etag"] == old.headers["etag"]) == (True, False)


@pytest.mark.parametrize(
    "part",
    [
        Part(raw=b"PK", media_type="application/zip"),
        Part(url="data:application/zip;base64,UEs="),
        Part(text="hi", media_type="application/x-unknown"),
    ],
)
async def test_a_media_type_outside_the_input_modes_is_refused(client, part):
    with pytest.raises(ContentTypeNotSupportedError, match="It takes text/plain"):
        await send(client, "look", part)


async def test_an_answers_id_that_is_used_again_with_other_text_is_refused(client):
    task, message_id = await send(client, script(Call("refund", order_id=9004), Say("Done."))), unique()
    await send(client, "reject", task=task.id, id=message_id)
    for address in ({"task": task.id}, {"context": task.context_id}):
        with pytest.raises(InvalidParamsError, match="`messageId`"):
            await send(client, "approve", id=message_id, **address)


async def test_a_large_integer_is_never_rounded(daemon):
    async with connect(daemon) as client:
        with pytest.raises(InvalidParamsError, match="as a string"):
            await send(client, data({"order": 2**60 + 1}))
        task = await send(client, script(Call("refund", order_id=2**60 + 1), Say("Done.")))
        assert content_of(task.status.message.parts)[1]["interrupts"][0]["arguments"] == {"order_id": str(2**60 + 1)}
        assert answer_of(await send(client, "reject", task=task.id)) == "Done."


async def test_approve_counts_as_a_part_of_its_own_and_inside_a_template_leaves_the_approval_open(client):
    task = await send(client, script(Call("refund", order_id=9005), Say("{result}")))
    for address in ({"task": task.id}, {"context": task.context_id}):
        with pytest.raises(InvalidParamsError, match="Reply `approve` or `reject`"):
            await send(client, "<context>Today is Monday.</context><query>approve</query>", **address)
    assert answer_of(await send(client, "Today is Monday.", "approve", task=task.id)) == "refunded order 9005"
