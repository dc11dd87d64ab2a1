"""The manual's manifests, and the files and Python that go with them."""

import json
import os
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx2
import pytest

from agentpool import AgentPool, AnswerNeeded, ManifestError
from agentpool.evals import Dataset
from agentpool.manifest import load_manifest
from agentpool_server import create_app
from agentpool_server.cli.init import SCAFFOLDS
from tests.manual.examples import assert_shows, examples, execute, sh
from tests.support.daemon import DEADLINE, write_manifest
from tests.test_docs import PAGES, ROOT, blocks

SHOP = """
from pydantic import BaseModel

class Order(BaseModel):
    id: int

def opening_hours(city): return f"{city} opens at nine."
def find_order(order_id: int): return "shipped"
def refund(order_id: int): return "refunded"
def stock_level(item: str): return 3
"""
AUDIT = """
from pydantic_ai.capabilities import AbstractCapability

class LogRequests(AbstractCapability): ...
"""
DONE = {"responses": {"200": {"description": "Done."}}}
OPENAPI = {
    "openapi": "3.1.0",
    "info": {"title": "Shop", "version": "1"},
    "paths": {"/orders": {"get": DONE | {"tags": ["orders"]}, "delete": DONE}, "/search": {"post": DONE}},
}
NAMES_A_SERVER = re.compile(r"://|_URL\}|type: acp")
MANIFESTS = {
    f"{page.stem}-{number}": text
    for page in PAGES
    for number, text in enumerate(blocks(page, "yaml"), 1)
    if page.stem != "tutorial"  # whose second block only adds to its first
}


@pytest.fixture
def folder(tmp_path, monkeypatch, upstream):
    """Holds every module that a manifest of the manual imports. The providers are the scripted upstream."""
    files = {
        "shop.py": SHOP,
        "audit.py": AUDIT,
        "shop.yml": json.dumps(OPENAPI),
        "handbook/returns.md": "Return it within 30 days.",
        "projects/notes.txt": "",
        "payments.py": "def count_errors(): return 3\ndef refund(order_id: int, amount: float): return 'refunded'",
        "guards.py": examples("middleware", "python")[0],
        "desk.py": examples("python-agents", "python")[0],
        "orders_server.py": examples("mcp-tools", "python")[0],
        "skills/release/SKILL.md": examples("tools", "markdown")[0],
    }
    write_manifest(tmp_path, "", files)
    (tmp_path / "shop.py").write_text(SHOP, encoding="utf-8")
    monkeypatch.setenv("OPENAI_BASE_URL", upstream.url)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "unused")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)  # as an active venv does
    monkeypatch.chdir(tmp_path)
    return tmp_path


def pool_of(folder, manifest):
    if not re.search(r"^agents:", manifest, re.MULTILINE):
        manifest += "agents: {desk: {model: scripted}}\n"
    (folder / "agents.yml").write_text(manifest, encoding="utf-8")
    return AgentPool(folder / "agents.yml", db="memory")


@pytest.mark.parametrize("name", MANIFESTS)
async def test_a_manifest_builds_and_its_nodes_answer(name, folder, monkeypatch, upstream):
    """One that names a server or a program of its own is built but not started, so that nothing is contacted."""
    text = MANIFESTS[name]
    for variable in re.findall(r"\$\{(\w+)\}", text):
        monkeypatch.setenv(variable, upstream.url if variable.endswith("URL") else f"the-value-of-{variable}" * 2)
    if NAMES_A_SERVER.search(text):
        assert pool_of(folder, text).manifest.warnings == ()
        return
    async with pool_of(folder, re.sub(r"\b(openai|anthropic):(?=\w)", "openai:scripted-", text)) as pool:
        assert pool.manifest.warnings == ()
        for node in (*pool.manifest.agents, *pool.manifest.teams, *pool.manifest.graphs):
            if not pool[node].output_schema and node != "refunds":  # the upstream gives text, and that one asks
                assert (await pool[node].run("Hello")).text


async def test_the_function_agent_asks_before_it_refunds(folder):
    async with pool_of(folder, examples("python-agents", "yaml")[0]) as pool:
        with pytest.raises(AnswerNeeded) as waiting:
            await pool["refunds"].run("7")
        reply = await pool.approve(waiting.value.interrupts[0].id)
    assert reply.text == "I found the order. Order 7 is refunded."


async def test_a_session_is_continued_by_its_name(folder, capsys):
    await execute(examples("sessions", "python")[0])
    assert capsys.readouterr().out.endswith("You said: And order 8?\n")


async def test_the_small_mcp_server_answers(folder):
    async with pool_of(folder, examples("mcp-tools", "yaml")[0]) as pool:
        assert (await pool["desk"].run("Where is order 7?")).text == "Order 7 has shipped."


async def test_the_node_with_steps_runs():
    pool = AgentPool(db="memory")
    pool.register((await execute(examples("debugger", "python")[0]))["Shout"]("shout"))
    async with pool:
        assert (await pool["shout"].run(" hello ")).text == "HELLO"


async def test_the_skill_is_read_as_a_resource(folder, capsys):
    async with pool_of(folder, examples("tools", "yaml")[0]) as pool:
        await execute(examples("tools", "python")[0], pool=pool)
    printed = capsys.readouterr().out
    assert "skill://release/SKILL.md" in printed and "Follow checklist.md" in printed


def test_the_file_of_prompts_adds_a_default_and_ends_the_split(folder):
    (folder / "prompts.json").write_text(examples("prompts", "json")[0], encoding="utf-8")
    versions = pool_of(folder, examples("prompts", "yaml")[0]).manifest.agents["desk"].prompt_versions
    assert (versions.default, versions.split, set(versions.versions)) == ("v4", {}, {"brief", "careful", "v4"})


def test_the_dataset_loads(tmp_path):
    (tmp_path / "cases.csv").write_text(examples("evals", "csv")[0], encoding="utf-8")
    [case] = Dataset.load(tmp_path / "cases.csv")
    assert (case.input, case.expected_output, list(case.metadata)) == ("Where is order 7?", "In Leeds.", ["tools"])


async def test_a_folders_models_and_routes_are_served_to_whom_the_function_signs_in(tmp_path):
    schemas, api = examples("manifest", "python")
    accounts = """
def find_account(credential):
    return type("Account", (), {"name": "ada", "team": "shop"}) if credential == "ada's" else None
"""
    files = {f"assistant/{name}": text for name, text in {"schemas.py": schemas, "api.py": api}.items()}
    files = SCAFFOLDS["folder"].files | files | {"signin.py": examples("security", "python")[0] + accounts}
    write_manifest(tmp_path, "server: {auth: {custom: signin.who}}", files)
    app = create_app(AgentPool(tmp_path, db="memory"), protocols=["rest"])
    client = httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://127.0.0.1/api/v1")
    async with app.router.lifespan_context(app), client:
        assert (await client.get("/me")).status_code == 401
        client.headers["Authorization"] = "Bearer ada's"
        assert (await client.get("/me")).json()["roles"] == ["finance"]
        assert (await client.get("/agents/assistant/about")).json() == {"description": "Greets someone by name."}
        run = await client.post("/agents/assistant/invoke", json={"input": {"name": "Ada"}})
        assert run.json()["output"] == {"greeting": "Welcome to agentpool, Ada."}


def test_mistakes_read_as_shown(folder):
    mistaken = "agents:\n  desk:\n    model: scripted\n    tols: []\n    output_type: Verdikt\n"
    (folder / "agents.yml").write_text(mistaken + "responses: {Verdict: {response_schema: {fields: {ok: bool}}}}")
    with pytest.raises(ManifestError) as refused:
        load_manifest("agents.yml")
    assert f"{refused.value}\n" == examples("manifest", "text")[0]

    (folder / "agents/billing").mkdir(parents=True)
    (folder / "agents/billing/agent.py").write_text("\n" * 11 + "{}['BILLING_URL']")
    with pytest.raises(ManifestError) as refused:
        AgentPool("agents")
    assert_shows(examples("manifest", "text")[1], str(refused.value))


async def test_the_assistant_takes_a_service_of_your_own(folder, monkeypatch):
    shutil.copytree(ROOT / "configs/assistant", folder / "configs/assistant", ignore=shutil.ignore_patterns(".*"))
    monkeypatch.setenv("ASSISTANT_TIMEZONE", "Europe/Oslo")
    monkeypatch.setenv("AGENTPOOL_MODEL", "openai:alpha")
    names = await execute(examples("examples", "python")[0], MyTasks=SimpleNamespace)
    async with names["pool"] as pool:
        assert (await pool["assistant"].run("Hello")).text.endswith("says: Hello")


@pytest.mark.slow
@pytest.mark.parametrize(("page", "answer"), [("cli", "That makes 5"), ("manifest", "Welcome to agentpool, Ada.")])
def test_what_init_writes_is_run_and_served(tmp_path, start_daemon, page, answer):
    [commands] = examples(page, "sh")
    before, _, config = commands.partition("agentpool serve ")
    assert answer in sh(before, tmp_path)
    daemon = start_daemon(tmp_path / config.strip(), "--protocol", "rest")
    assert httpx2.get(f"{daemon.url}/api/v1/agents/assistant", timeout=DEADLINE).is_success
