"""`agentpool doctor`."""

import json
import sqlite3
import sys
from contextlib import closing

import pytest

from agentpool import AgentPool
from agentpool.build.doctor import diagnose
from agentpool.manifest import load_manifest
from tests.support.daemon import free_port, run_cli, write_manifest
from tests.support.postgres import query
from tests.support.provider import Provider, refusal

SECRET = "very-secret-key-0123456789"
HEALTHY = f"""
model_variants:
  house: {{identifier: "openai:desk", base_url: "${{UPSTREAM_URL}}", api_key: {SECRET}}}
knowledge:
  handbook: {{paths: [handbook/]}}
agents:
  desk:
    model: house
    mcp_servers: [{{name: sums, type: stdio, command: {sys.executable}, args: [mcp_server.py]}}]
"""


async def checks_of(kind, config, db=None):
    return [result for result in await diagnose(load_manifest(config), db) if result.kind == kind]


async def database_check(folder, db=None):
    [result] = await checks_of("database", write_manifest(folder, "agents: {desk: {model: scripted}}"), db)
    return result


@pytest.mark.slow
def test_a_healthy_manifest_passes_and_no_database_is_made(tmp_path):
    done = run_cli("doctor", write_manifest(tmp_path, HEALTHY, {"handbook/returns.md": "Within 30 days."}))
    assert done.returncode == 0, done.stdout + done.stderr
    headings = [line.split(None, 1) for line in done.stdout.splitlines()[:-2] if not line.startswith(" ")]
    names = ["manifest agents.yml", "model house (openai:desk)", "MCP server sums", "database storage"]
    assert headings == [["ok", name] for name in (*names, "knowledge handbook", "sandbox shell")]
    assert not (tmp_path / ".agentpool").exists()


def test_every_failure_is_reported_with_advice_and_without_secrets(tmp_path):
    nowhere = f"127.0.0.1:{free_port()}"
    with Provider(refusal(401, f"Incorrect key: {SECRET}")) as provider:
        models = {
            "refusing": {"identifier": "openai:a", "base_url": provider.url, "api_key": SECRET},
            "away": {"identifier": "openai:b", "base_url": f"http://{nowhere}/v1"},
            "unset": {"identifier": "openai:c", "base_url": provider.url, "api_key": "${DOCTORS_KEY}"},
        }
        servers = [
            {"name": "missing", "type": "stdio", "command": "./no-such-program"},
            {"name": "spare", "type": "streamable-http", "url": f"http://{nowhere}/mcp", "optional": True},
        ]
        manifest = {
            "model_variants": models,
            "storage": {"url": f"postgresql://ann:{SECRET}@{nowhere}/shop"},
            "knowledge": {"handbook": {"paths": ["handbook/"]}},
            "agents": {"desk": {"model": "refusing", "mcp_servers": servers}},
        }
        done = run_cli("doctor", write_manifest(tmp_path, json.dumps(manifest), {"handbook/a.xlsx": ""}), "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"]) == (1, False)
    assert SECRET not in done.stdout + done.stderr
    expected = [
        ("failed", "DOCTORS_KEY is not set"),
        ("failed", "did not accept the API key"),
        ("failed", "cannot be reached"),
        ("failed", "variable that is not set"),
        ("failed", "No such file or directory"),
        ("warning", "It is down"),
        ("failed", "Cannot open the database"),
        ("failed", "handbook/a.xlsx"),
        ("ok", "none is needed"),
    ]
    for check, (status, words) in zip(report["checks"], expected, strict=True):
        assert (check["status"], words in check["detail"], bool(check["advice"])) == (status, True, status != "ok"), (
            check
        )


async def test_code_that_cannot_be_imported_fails_at_its_line(tmp_path):
    manifest = "agents: {desk: {model: scripted, tools: [doctors_shop.find]}}"
    config = write_manifest(tmp_path, manifest, {"doctors_shop.py": "def find(): ...\nimport no_such_library"})
    [code] = await checks_of("code", config, "memory")
    assert code.status == "failed"
    assert "doctors_shop.py:2:" in code.detail and "No module named 'no_such_library'" in code.detail


@pytest.mark.parametrize(("settings", "status"), [("", "ok"), ("raise KeyError('URL')", "failed")])
async def test_the_code_of_a_folder_of_agents_is_imported(tmp_path, settings, status):
    (tmp_path / "desk").mkdir()
    (tmp_path / "desk/agent.py").write_text("from . import config\ndef agent(prompt): return prompt", encoding="utf-8")
    (tmp_path / "desk/config.py").write_text(settings, encoding="utf-8")
    [code] = await checks_of("code", tmp_path, "memory")
    assert (code.status, "config.py:1:" in code.detail) == (status, status == "failed"), code


async def test_a_model_is_offered_a_tool_only_if_its_agent_has_tools(tmp_path):
    """This model takes tools only over Responses."""
    manifest = """
    agents:
      plain: {model: {identifier: "openai:gpt-6-luna", base_url: "${UPSTREAM_URL}"}}
      desk: {model: {identifier: "openai:gpt-6-luna", base_url: "${UPSTREAM_URL}", seed: 1}, tools: [{type: plan}]}
    """
    plain, desk = await checks_of("model", write_manifest(tmp_path, manifest), "memory")
    assert (plain.status, desk.status) == ("ok", "failed")
    assert "api_type: responses" in desk.detail


async def test_an_acp_agents_program_must_be_installed(tmp_path):
    agents = {"here": {"type": "acp", "command": sys.executable}, "missing": {"type": "acp", "command": "./nothing"}}
    results = await checks_of("program", write_manifest(tmp_path, json.dumps({"agents": agents})), "memory")
    assert [(result.name, result.status) for result in results] == [("here", "ok"), ("missing", "failed")]


@pytest.mark.parametrize(
    ("revision", "status", "words"),
    [(None, "ok", "up to date"), ("0001", "warning", "will be migrated"), ("9999", "failed", "newer")],
)
async def test_a_database_is_judged_and_left_as_it_was(tmp_path, revision, status, words):
    path = tmp_path / "data" / "a b#.db"
    async with AgentPool(db=f"sqlite:///{path}"):
        pass
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE agentpool_version SET version_num = coalesce(?, version_num)", [revision])
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    result = await database_check(tmp_path, f"sqlite:///{path}")
    assert (result.status, words in result.detail) == (status, True), result
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


@pytest.mark.soak
async def test_postgresql_gets_no_tables(tmp_path, postgres):
    url = postgres.new_database()
    assert "will be set up" in (await database_check(tmp_path, url)).detail
    assert query(url, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == []
    async with AgentPool(db=url):
        assert (await database_check(tmp_path, url)).detail.endswith("is up to date, and can be written.")
