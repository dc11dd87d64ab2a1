import json
import textwrap

import httpx2
import pytest
from jsonschema import Draft202012Validator

from agentpool import AgentPool, ManifestError, RunError
from agentpool.errors import InvalidRequest
from agentpool_server import create_app
from tests.support.daemon import run_cli
from tests.support.upstream import Output, script, text_of

SCHEMAS = """
from pydantic import BaseModel

class Item(BaseModel):
    price: int

class QuoteRequest(BaseModel):
    item: Item
    count: int

class QuoteResponse(BaseModel):
    total: int
"""

SHOP = {
    "quote/agent.py": """
        from schemas import QuoteRequest

        def agent(request):
            assert isinstance(request, QuoteRequest)
            return {"total": request.item.price * request.count} if request.count else "nothing to quote"
    """,
    "quote/schemas.py": SCHEMAS,
    "quote/api.py": """
        from starlette.responses import JSONResponse
        from starlette.routing import Route

        async def sample(request):
            reply = await request.state.agent.run({"item": {"price": 1}, "count": request.path_params["count"]})
            return JSONResponse(reply.content.total)

        routes = [Route("/sample/{count:int}", sample)]
    """,
    "agents.yml": "teams: {desk: {mode: sequential, members: [quote]}}",
}
ORDER = {"item": {"price": 3}, "count": 2}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text), encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def daemon(start_module_daemon, tmp_path_factory):
    return start_module_daemon(write(tmp_path_factory.mktemp("shop") / "agents", SHOP))


async def test_folders_keep_their_equally_named_modules_apart(tmp_path):
    late = (
        "def agent(prompt, ctx):\n    import config, common\n    return [config.NAME, config is ctx.config, common.X]"
    )
    files = {
        "one/agent.py": late,
        "two-b/agent.py": late,
        "json/__init__.py": "import json\nfrom .config import NAME\nagent = lambda p, ctx: NAME + ctx.prompts['end']",
        "json/prompts.json": '{"end": "!"}',
        **{f"{name}/config.py": f"NAME = {name!r}" for name in ("one", "two-b", "json")},
        "common.py": "X = 1",
        "_drafts/agent.py": "not even Python",
        "notes/README.md": "",
    }
    async with AgentPool.from_folder(write(tmp_path, files)) as pool:
        replies = {name: (await pool[name].run("?")).content for name in pool}
    assert replies == {"json": "json!", "one": ["one", True, 1], "two-b": ["two-b", True, 1]}


async def test_a_yaml_agent_uses_its_folders_prompts_files_tools_and_response_model(tmp_path, upstream):
    files = {
        "agents.yml": 'model_variants: {house: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}", api_key: x}}',
        "a/agent.yml": "model: house\ntools: [tools.add]",
        "a/prompts.json": '{"system": "Write ${prices} in euros."}',
        "a/tools.py": "def add(a: int): return a",
        "a/schemas.py": "import pydantic\nclass Response(pydantic.BaseModel):\n    total: int",
        "b/agent.yml": "model: house\nsystem_prompt: [{reference: tone}, {path: rules.md}]",
        "b/prompts.json": '{"tone": "Be brief."}',
        "b/rules.md": "Never guess.",
    }
    async with AgentPool.from_folder(write(tmp_path, files)) as pool:
        assert (await pool["a"].run(prompt := script(Output({"total": 6})))).content.total == 6
    assert text_of(upstream.requests_for(prompt)[0].messages[0]) == "Write ${prices} in euros."
    assert ([tool.name for tool in pool["a"].tools], pool["b"].system_prompt) == (["add"], "Be brief.\n\nNever guess.")


async def test_request_and_response_models_are_enforced_for_callers_and_in_teams(tmp_path):
    async with AgentPool.from_folder(write(tmp_path, SHOP)) as pool:
        assert (await pool["quote"].run(ORDER)).content.total == 6
        assert (await pool["desk"].run(ORDER)).text == '{"total": 6}'
        with pytest.raises(InvalidRequest, match="count: Field required"):
            await pool["quote"].run({"item": {"price": 3}})
        with pytest.raises(RunError, match="does not fit what quote takes"):
            await pool["desk"].run("hello")
        with pytest.raises(RunError, match="does not fit its response model"):
            await pool["quote"].run({**ORDER, "count": 0})


def test_request_and_response_models_are_enforced_on_other_protocols(daemon):
    def chat(text):
        body = {"model": "quote", "messages": [{"role": "user", "content": text}]}
        return httpx2.post(f"{daemon.url}/v1/chat/completions", json=body)

    assert chat(json.dumps(ORDER)).json()["choices"][0]["message"]["content"] == '{"total": 6}'
    assert chat('{"count": "many"}').status_code == 400


def test_the_openapi_document_shows_the_models(daemon):
    document = httpx2.get(f"{daemon.url}/api/v1/openapi.json").json()
    operation = document["paths"][path := "/api/v1/agents/quote/invoke"]["post"]
    takes, gives = (
        Draft202012Validator({**part["content"]["application/json"]["schema"], "components": document["components"]})
        for part in (operation["requestBody"], operation["responses"]["200"])
    )
    good, bad = {"input": ORDER}, {"input": {**ORDER, "item": {"price": "free"}}}
    assert (takes.is_valid(good), takes.is_valid(bad)) == (True, False)
    assert httpx2.post(daemon.url + path, json=bad).status_code == 400
    run = httpx2.post(daemon.url + path, json=good).json()
    assert (gives.is_valid(run), gives.is_valid({**run, "output": {}})) == (True, False)


def test_a_folders_routes_need_the_same_authentication(daemon):
    url = f"{daemon.url}/api/v1/agents/quote"
    assert httpx2.get(f"{url}/sample/4").json() == 4
    assert httpx2.get(f"{url}/sample/4", headers={"origin": "https://elsewhere.example"}).status_code == 403
    assert httpx2.get(f"{url}/card").json()["output_schema"]["required"] == ["total"]
    assert (httpx2.get(f"{url}/nothing").status_code, httpx2.get(f"{url}/invoke").status_code) == (404, 405)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("agent.py", "x = 1\ndef agent(:\n", r"agent.py:2:\d+: error: this is not valid Python"),
        ("agent.py", "x = 1\nimport missing_library\n", r"agent.py:2:1: error: .*missing_library"),
        ("agent.py", "agnet = str.upper", r"agent.py:1:1: error: .*has no 'agent'; did you mean 'agnet'"),
        ("config.py", "\n\nKEY = {}['key']", r"config.py:3:1: error: .*KeyError"),
        ("agent.yml", "model: scripted\ntols: []", r"agent.yml:2:1: error: unknown key 'tols'"),
        ("agent.yml", "- a list", r"agent.yml:1:1: error: .*must be a map"),
        ("prompts.json", '{\n"a": }', r"prompts.json:2:6: error: this is not JSON"),
        ("prompts.json", '{\n"a": 1}', r"prompts.json:2:6: error: this must map names to texts"),
        ("schemas.py", "Request = dict", r"schemas.py:1:1: error: Request must be a pydantic model"),
        ("api.py", "paths = []", r"api.py:1:1: error: this defines no routes"),
    ],
)
def test_a_broken_folder_is_reported_with_its_file_and_line(tmp_path, name, text, expected):
    write(tmp_path, {"good/agent.py": "agent = str.upper", "bad/agent.py": "agent = str.upper", f"bad/{name}": text})
    with pytest.raises(ManifestError, match=f"bad/{expected}") as caught:
        create_app(AgentPool.from_folder(tmp_path), protocols=["rest"])
    assert len(caught.value.problems) == 1


def test_a_folder_without_agents_says_what_one_looks_like(tmp_path):
    done = run_cli("serve", tmp_path)
    assert (done.returncode, "holds no agents" in done.stderr) == (2, True)
