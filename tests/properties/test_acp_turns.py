"""Any log gives legal updates on ACP, and one response to the prompt."""

import asyncio
from pathlib import Path

import pytest
from acp import RequestError
from acp.schema import ClientCapabilities

from agentpool import events as ev
from agentpool_server.protocols.acp.editor import EditorConnection, SessionUpdateWriter
from agentpool_server.protocols.acp.handler import as_request_errors
from agentpool_server.protocols.acp.session import AcpTurn, AcpTurnContext
from tests.properties.logs import FAILURE, ROOT, said
from tests.properties.streams import ending_of, for_any_log
from tests.support.daemon import DEADLINE
from tests.support.runs import LOCAL

RESPONSES = {
    **dict.fromkeys(("finished", "client_calls"), "end_turn"),
    **{same: same for same in ("max_tokens", "refusal", "cancelled")},
    "failed": (-32603, {"code": FAILURE.code}),
    "cut": (-32603, None),
}


class Connection:
    """A fake editor that never answers, since the log contains other clients' answers."""

    def __init__(self):
        self.updates, self.dialogs = [], 0

    async def send_notification(self, method, params):
        self.updates.append((params["sessionId"], params["update"]))

    async def send_request(self, method, params):
        self.dialogs += 1
        try:
            await asyncio.Future()
        finally:
            self.dialogs -= 1


class Runner:
    def __init__(self, log):
        self.follow, self.files = log.follow, log.files
        self.asked = {i.id: i for event in log.events if isinstance(event, ev.RunWaiting) for i in event.interrupts}

    async def interrupt(self, caller, interrupt_id):
        return self.asked[interrupt_id]


async def response_of(turn):
    try:
        with as_request_errors("session/prompt"):
            return (await turn.response()).stop_reason
    except RequestError as error:
        return error.code, error.data


@pytest.mark.parametrize(
    "capabilities", [{}, {"subagents": {}, "elicitation": {"form": {}}}], ids=["plain", "everything"]
)
@for_any_log
async def test_each_call_opens_and_closes_once_and_the_response_comes_last(capabilities, log):
    editor, runner, ending = EditorConnection(connection := Connection()), Runner(log), ending_of(log.events)
    editor.capabilities = ClientCapabilities.model_validate(capabilities)
    context = AcpTurnContext(
        runner, LOCAL, SessionUpdateWriter(editor, ROOT, Path("/work")), None, lambda: asyncio.sleep(0)
    )
    turn = AcpTurn(context, log.run_at(0), is_own=True, after=None)
    async with asyncio.timeout(DEADLINE):
        response, before = await response_of(turn), len(connection.updates)
        await asyncio.gather(turn.task, return_exceptions=True)
    remarks = "".join(u["content"]["text"] for _, u in connection.updates if u["sessionUpdate"].endswith("_chunk"))
    if "May I?" in remarks:  # a text question ends the prompt, so a later failure is shown as a message
        assert (capabilities, response, remarks.count("The turn failed")) == ({}, "end_turn", ending == "failed")
    else:
        assert (response, before, "The turn failed" in remarks) == (RESPONSES[ending], len(connection.updates), False)
    assert connection.dialogs == 0
    calls, sessions, texts = screen_after(connection.updates)
    assert texts == said(log.events, with_void=True)
    if ending != "cut":
        assert set(calls.values()) <= {"completed", "failed"}
        assert [session for session, state in sessions.items() if state != "idle"] == [ROOT]


def screen_after(updates):
    """The status of each call, the state of each session, and the text of each of the root's messages."""
    calls, sessions, texts = {}, {ROOT: "running"}, {}
    for session, update in updates:
        assert sessions[session] != "idle"
        match update["sessionUpdate"]:
            case "tool_call":
                assert (session, update["toolCallId"]) not in calls
                calls[session, update["toolCallId"]] = update.get("status")
            case "tool_call_update":
                status = calls[session, update["toolCallId"]]
                assert status not in ("completed", "failed")
                calls[session, update["toolCallId"]] = update.get("status", status)
            case "subagent_update":
                assert sessions.get(update["sessionId"]) != "idle"
                sessions[update["sessionId"]] = update["state"]["state"]
            case "agent_message_chunk" if session == ROOT and "messageId" in update:
                texts[update["messageId"]] = texts.get(update["messageId"], "") + update["content"]["text"]
    return calls, sessions, texts
