"""Files that tools and agents give: who gets them, and how they are stored."""

import base64
import inspect
import json
import sqlite3
from contextlib import asynccontextmanager, closing
from dataclasses import replace

import pytest
from pydantic_ai import BinaryImage, FilePart, ModelResponse
from pydantic_ai.models import CompletedStreamedResponse
from pydantic_ai.models.function import FunctionModel

from agentpool import Agent, AgentPool, AnswerNeeded, File, RunError
from agentpool.errors import NotFound
from agentpool.interrupts import Answer
from agentpool.manifest import ProviderModelConfig
from agentpool.models import build_model
from agentpool.requests import Caller
from tests.support import pool_fixtures, reports
from tests.support.daemon import run_cli, write_manifest
from tests.support.provider import Provider, called, refusal, said
from tests.support.reports import CSV, PNG, ZIP
from tests.support.runs import LOCAL, events_of, outcome_of, submit
from tests.support.upstream import Call, Say, script
from tests.test_docs import blocks, page_named

open_pool, pool = pool_fixtures.open_pool, pool_fixtures.pool

MANIFEST = """
model_variants:
  house: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}"}
limits: {max_file_size: 1kB}
agents:
  desk:
    model: house
    tools: [reports.sales, reports.chart, reports.custom]
  clerk: {model: house, tools: [{import_path: reports.sales, requires_confirmation: true, approver_role: finance}]}
  boss: {model: house, workers: [exporter]}
  exporter: {type: python, import_path: reports.exporter}
  painter: {type: python, import_path: reports.painter}
  silent: {type: python, import_path: reports.silent}
  reader: {type: python, import_path: reports.reader}
teams:
  both: {mode: parallel, members: [exporter, painter]}
  chain: {mode: sequential, members: [exporter, reader]}
"""
ANN, BOB = Caller("ann", "default"), Caller("bob", "default")
FINANCE = Caller("fay", "default", ("admin", "finance"))


@pytest.fixture
def config(tmp_path):
    return write_manifest(tmp_path, MANIFEST, {"reports.py": inspect.getsource(reports)})


def contents(reply):
    return [(file.name, file.media_type, file.data) for file in reply.files]


def stored(pool):
    """The number of stored files, and all else that the database holds."""
    with closing(sqlite3.connect(pool.service.database_file)) as database:
        tables = ("messages", "events", "journal", "runs")
        rest = "".join(str(database.execute(f"SELECT * FROM {table}").fetchall()) for table in tables)
        return database.execute("SELECT count(*) FROM files").fetchone()[0], rest


async def test_the_files_of_tools_come_with_the_answer_and_the_model_sees_what_it_can(pool, upstream):
    prompt = script(Call("sales"), Call("sales"), Call("chart"))
    reply = await pool["desk"].run(prompt)
    assert "März,7" in str(upstream.requests_for(prompt)[-1].messages)
    assert contents(reply) == [
        ("sales.csv", "text/csv", CSV),
        ("file.png", "image/png", PNG),
    ]
    count, rest = stored(pool)
    assert count == 2
    assert not any(base64.urlsafe_b64encode(data).decode() in rest for data in (CSV, PNG))


async def test_a_later_turn_after_a_restart_shows_the_model_each_file_once(config, upstream):
    async with AgentPool(config) as pool:
        await pool["desk"].run(script(Call("sales"), Say("Done")), session_id="s")
    async with AgentPool(config) as pool:
        reply = await pool["desk"].run(later := script(Say("Seven")), session_id="s")
        answer = (await pool.service.sessions.messages(LOCAL, "s"))[3]
    assert str(upstream.requests_for(later)[-1].messages).count("März,7") == 1
    assert reply.files == ()
    assert [(file.name, file.size, file.data) for file in answer.files] == [("sales.csv", len(CSV), None)]


async def test_functions_generators_members_and_subagents_give_files(pool):
    csv, png = ("sales.csv", "text/csv", CSV), ("chart.png", "image/png", PNG)
    replies = [await pool[name].run("4") for name in ("exporter", "painter", "silent")]
    assert [(reply.content, contents(reply)) for reply in replies] == [
        ("Here it is.", [csv]),
        ("Painting. Done.", [png]),
        ("", [("note.txt", "text/plain", b"xxxx")]),
    ]
    team = await pool["both"].run("Go")
    assert (contents(team), contents(team.messages[1])) == ([csv, png], [png])
    assert contents(await pool["boss"].run(script(Call("ask_exporter", prompt="Go"), Say("Done")))) == [csv]


async def test_the_next_member_reads_a_file_after_a_wait_and_a_restart(config):
    async with AgentPool(config) as pool:
        with pytest.raises(AnswerNeeded) as waiting:
            await pool["chain"].run("Go")
    async with AgentPool(config) as pool:
        reply = await pool.approve(waiting.value.interrupts[0].id)
        count, rest = stored(pool)
    assert (reply.content, contents(reply)) == (f"sales.csv={len(CSV)}", [("sales.csv", "text/csv", CSV)])
    assert count == 1
    assert base64.urlsafe_b64encode(CSV).decode() not in rest


async def test_a_model_may_answer_with_an_image_alone(open_pool):
    class Artist(FunctionModel):
        @asynccontextmanager
        async def request_stream(self, messages, settings, parameters, run_context=None):
            response = await self.request(messages, settings, parameters)
            yield CompletedStreamedResponse(response, model_request_parameters=parameters, replay_events=True)

    image = FilePart(BinaryImage(PNG, media_type="image/png"))
    pool = await open_pool(Agent("artist", model=Artist(lambda messages, info: ModelResponse([image]))))
    assert contents(await pool["artist"].run("A teapot")) == [("file.png", "image/png", PNG)]


async def test_a_file_over_the_limit_is_refused_with_the_reason(pool):
    reply = await pool["desk"].run(script(Call("custom", media_type="a/b", name="big", size=1001), Say("{result}")))
    assert reply.files == ()
    assert "The file big has 1001 bytes, and limits.max_file_size allows 1.0KB" in reply.content
    assert (await pool["silent"].run("1000")).files[0].size == 1000
    with pytest.raises(RunError, match="max_file_size"):
        await pool["silent"].run("1001")


async def test_middleware_reads_and_replaces_the_files_of_an_answer(config):
    class Redact:
        def after(self, reply, ctx):
            return replace(reply, files=tuple(replace(f, data=f.data.replace(b"7", b"?")) for f in reply.files))

    pool = AgentPool(config)
    pool.add_middleware(Redact())
    async with pool:
        assert (await pool["exporter"].run("Go")).files[0].data == CSV.replace(b"7", b"?")


async def test_only_its_owner_and_an_admin_get_a_file_and_it_goes_with_its_sessions(pool):
    service = pool.service
    run = await submit(pool, script(Call("sales"), Say("Done")), caller=ANN)
    [file] = (await events_of(pool, run))[-1].reply.files
    assert file.data is None
    assert (await service.files.get(LOCAL, file.id)).data == CSV
    for other in (BOB, Caller("ann", "elsewhere", ("admin",))):
        with pytest.raises(NotFound):
            await service.files.get(other, file.id)
    fork = await service.sessions.fork(ANN, run.session_id)
    await service.sessions.delete(ANN, run.session_id)
    assert (await service.files.get(ANN, file.id)).data == CSV
    await service.sessions.clear(ANN, fork.id)
    assert stored(pool)[0] == 0
    await events_of(pool, await submit(pool, "Go", node="exporter", caller=ANN))
    await service.users.erase(LOCAL, "ann")
    assert stored(pool)[0] == 0


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        (File("text/csv", b"", name="../../a\r\nb.csv"), ("ab.csv", "text/csv")),
        (File("text/html\r\nx: y", b"", name="C:\\x\\.."), ("file.bin", "application/octet-stream")),
    ],
)
def test_a_stored_file_has_a_plain_name_and_media_type(given, kept):
    assert (given.identified().name, given.identified().media_type) == kept


def test_the_command_line_saves_files_and_overwrites_none(config, tmp_path):
    (folder := tmp_path / "out").mkdir()
    (folder / "sales.csv").write_bytes(b"mine")
    done = run_cli("run", config, "exporter", "Go", "--save-to", folder)
    assert (done.returncode, done.stdout) == (0, "Here it is.\n"), done.stderr
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == {"sales.csv": b"mine", "sales-2.csv": CSV}


def test_the_manuals_example_runs(capsys):
    [example] = [block for block in blocks(page_named("tools"), "python") if "File(" in block]
    exec(example, {})
    assert capsys.readouterr().out == "Here are the sales. [('sales.csv', b'month,total\\nMarch,7\\n')]\n"


async def test_a_file_that_the_provider_refuses_still_reaches_the_user(open_pool):
    with Provider(called("archive", "c1"), refusal(400, "Invalid file data"), said("Packed.")) as provider:
        model = build_model(ProviderModelConfig(identifier="openai:own", base_url=provider.url))
        reply = await (await open_pool(Agent("own", model=model, tools=[reports.archive])))["own"].run("Pack")
    assert (reply.content, contents(reply)) == ("Packed.", [("sales.zip", "application/zip", ZIP)])


@pytest.mark.parametrize(("media_type", "byte", "refusals"), [("text/csv", b"7", 0), ("application/pdf", b"\0", 1)])
async def test_a_file_that_is_too_large_for_the_model_reaches_the_user_whole(open_pool, media_type, byte, refusals):
    def export():
        return File(media_type, byte * 3_000_000)

    replies = [called("export", "c1"), *[refusal(413, "Too large")] * refusals, said("Done."), said("Welcome.")]
    with Provider(*replies) as provider:
        model = build_model(ProviderModelConfig(identifier="openai:own", base_url=provider.url))
        agent = (await open_pool(Agent("own", model=model, tools=[export]), manifest=None))["own"]
        reply = await agent.run("Export", session_id="s")
        await agent.run("Thanks", session_id="s")
    assert (reply.content, reply.files[0].size) == ("Done.", 3_000_000)
    assert [len(str(request)) < 1_100_000 for request in provider.requests[-2:]] == [True, True]


async def test_a_retry_gives_the_files_of_the_turn_that_failed(open_pool):
    with Provider(called("sales", "c1"), refusal(401), said("Done.")) as provider:
        model = build_model(ProviderModelConfig(identifier="openai:own", base_url=provider.url))
        pool = await open_pool(Agent("own", model=model, tools=[reports.sales]))
        endings = [await outcome_of(pool, await submit(pool, "Go", "own", session="s", resent=True)) for _ in range(2)]
    assert (endings[0].type, [file.name for file in endings[1].reply.files]) == ("run_failed", ["sales.csv"])


async def test_a_client_that_missed_an_approved_answer_gets_its_file_with_the_next(pool):
    def ask(prompt):
        return submit(pool, prompt, "clerk", ANN, session="s", catches_up=True)

    waiting = await outcome_of(pool, await ask(script(Call("sales"), Say("Done"))))
    segment = await pool.service.runs.answer(FINANCE, {waiting.interrupts[0].id: Answer(approved=True)})
    await outcome_of(pool, segment.run, segment.after)
    replies = [(await outcome_of(pool, await ask("Well?"))).reply for _ in range(2)]
    assert [[file.name for file in reply.files] for reply in replies] == [["sales.csv"], []]


@pytest.mark.soak
async def test_an_mcp_tool_and_a_remote_a2a_agent_give_files(start_daemon, config, open_pool, tmp_path_factory):
    remote = start_daemon(config.read_text().replace("1kB", "5MB"), files={"reports.py": inspect.getsource(reports)})
    agents = {
        "partner": {"type": "a2a", "url": f"{remote.url}/a2a/silent"},
        "desk": {
            "model": {"identifier": "openai:desk", "base_url": "${UPSTREAM_URL}"},
            "mcp_servers": [{"type": "streamable-http", "url": f"{remote.url}/mcp"}],
        },
    }
    pool = await open_pool(manifest=write_manifest(tmp_path_factory.mktemp("own"), json.dumps({"agents": agents})))
    assert contents(await pool["partner"].run("2000000")) == [("note.txt", "text/plain", b"x" * 2_000_000)]
    reply = await pool["desk"].run(script(Call("exporter", prompt="Go"), Say("Done")))
    assert contents(reply) == [("sales.csv", "text/csv", CSV)]
