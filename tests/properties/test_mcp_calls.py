"""Any log gives an MCP client progress in order, and then one result for each call."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest
from jsonschema import Draft202012Validator
from mcp_types import CallToolRequestParams, ClientCapabilities, InputRequiredResult

from agentpool import events as ev
from agentpool_server.protocols.mcp import call as client
from agentpool_server.protocols.mcp.call import McpClient, McpToolCall
from agentpool_server.protocols.mcp.primitives import tool_for
from tests.properties.logs import ROOT, RUN, said
from tests.properties.streams import ending_of, for_any_log
from tests.support.daemon import DEADLINE
from tests.support.runs import LOCAL

NODE = SimpleNamespace(name="desk", display_name="Desk", description=None, output_schema=None)
RESULTS = Draft202012Validator(tool_for(NODE).output_schema)
ANSWERS = "finished", "max_tokens", "refusal"


class Service:
    """A fake service and runner. `get` returns the run at the start and then at the end of each segment."""

    manifest = SimpleNamespace(path=None)
    database_file = None

    def __init__(self, log):
        self.runs, self.release, self.log = self, log.release, log
        self.files = log.files
        self._states = (state for run, events in log.segments() for state in (run, stopped(run, events)))

    async def get(self, *_):
        return next(self._states)

    submit = get

    async def follow(self, run, after):
        async for batch in self.log.follow(run, after):
            yield batch
            for _ in range(3):  # so that progress goes out between batches
                await asyncio.sleep(0)


class Session:
    """A fake client that never answers, since the log contains other clients' answers."""

    def __init__(self, capabilities):
        self.client_capabilities = ClientCapabilities.model_validate(capabilities)
        self.progress, self.forms = [], 0

    async def report_progress(self, count, total, message):
        self.progress.append((count, message))

    async def elicit_form(self, *_):
        self.forms += 1
        try:
            await asyncio.Future()
        finally:
            self.forms -= 1


def stopped(run, events):
    run = replace(run, position=run.position + len(events))
    match events[-1]:
        case ev.RunWaiting(interrupts=interrupts):
            return replace(run, status="waiting", interrupts=interrupts)
        case ev.RunCompleted(reply=reply):
            return replace(run, status="completed", reply=reply)
        case ev.RunFailed(error=error):
            return replace(run, status="failed", error=error)
        case ev.RunCancelled():
            return replace(run, status="cancelled")
    return run


@pytest.fixture(autouse=True)
def prompt_progress(monkeypatch):
    monkeypatch.setattr(client, "MIN_PROGRESS_INTERVAL", 0)


async def call(service, events, version, capabilities):
    session, tasks = Session(capabilities), asyncio.all_tasks()
    mcp_client = McpClient(SimpleNamespace(session=session, protocol_version=version, request_id=1), LOCAL)
    async with asyncio.timeout(DEADLINE):
        result = await McpToolCall(
            service, mcp_client, CallToolRequestParams(name="desk", arguments={"prompt": "hi"})
        ).serve()
        await asyncio.gather(*asyncio.all_tasks() - tasks, return_exceptions=True)  # nothing is left to send more
    assert ([count for count, _ in session.progress], session.forms) == (list(range(1, len(session.progress) + 1)), 0)
    # The end of the text may be only in the result.
    progress = iter("".join(message or "" for _, message in session.progress))
    assert all(
        letter in progress for letter in "".join(said(before_last_batch(service.log, events), with_void=True).values())
    )
    return result


def before_last_batch(log, events):
    places = {id(event): position for position, event in enumerate(log.events, 1)}
    ends = [count for count, event in enumerate(events[:-1], 1) if log.breaks_at(places[id(event)])]
    return events[: max(ends, default=0)]


def check_result(result, events):
    ending, run = ending_of(events), result.structured_content
    assert (result.is_error, bool(result.content)) == (ending not in ANSWERS, True)
    if ending == "cut":
        assert (run, "shutting down" in result.content[0].text) == (None, True)
        return
    RESULTS.validate(run)
    status = "completed" if isinstance(events[-1], ev.RunCompleted) else ending
    assert (run["session_id"], run["run_id"], run["status"]) == (ROOT, RUN, status)
    assert run.get("output") == (events[-1].reply.text if ending in ANSWERS else None)
    if ending == "waiting":
        assert all(asked.id in result.content[0].text for asked in events[-1].interrupts)


@pytest.mark.parametrize("capabilities", [{}, {"elicitation": {}}], ids=["plain", "forms"])
@for_any_log
async def test_a_call_returns_at_each_wait_and_every_result_but_an_answer_is_an_error(capabilities, log):
    service = Service(log)
    for _, events in log.segments():
        result = await call(service, events, "2026-07-28", capabilities)
        if capabilities and ending_of(events) == "waiting":
            assert isinstance(result, InputRequiredResult)
            assert (result.request_state, [*result.input_requests]) == (RUN, [i.id for i in events[-1].interrupts])
        else:
            check_result(result, events)


@for_any_log
async def test_a_handshake_call_withdraws_its_forms_and_follows_the_run_to_its_end(log):
    _, first = next(log.segments())
    check_result(await call(Service(log), first, "2025-11-25", {"elicitation": {}}), log.events)
