"""A reload takes the Python files as they are now."""

import os

import httpx2
import pytest

from agentpool import AgentPool, ManifestError
from tests.support.daemon import DEADLINE, wait_until, write_manifest
from tests.support.tool_calls import result_of
from tests.support.upstream import Call, Say, script

MODEL = '{identifier: "openai:desk", base_url: "${UPSTREAM_URL}"}'
MANIFEST = f"agents: {{desk: {{model: {MODEL}, tools: [prices.quote]}}}}"
PRICES = '''
from tables.rates import RATE
from tables import fees

calls = []

def quote() -> str:
    """Give a price."""
    import late_prices
    calls.append(1)
    return f"a1 {RATE} {fees.FEE} {late_prices.TAX} {len(calls)}"
'''
FILES = {
    "prices.py": PRICES,
    "tables/rates.py": "RATE = 'b1'",
    "tables/fees.py": "FEE = 'c1'",
    "late_prices.py": "TAX = 'd1'",
}


def edit(path, old, new):
    """Within the same second, where Python would trust its compiled file."""
    before = path.stat()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + 1000))


async def quote(pool):
    return (await result_of(pool, Call("quote"))).content


async def test_a_reload_takes_each_edited_module_and_keeps_the_state_of_unedited_code(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    async with AgentPool(write_manifest(tmp_path, MANIFEST, FILES), db="memory") as pool:
        assert await quote(pool) == "a1 b1 c1 d1 1"
        await pool.reload()
        assert await quote(pool) == "a1 b1 c1 d1 2"
        expected = "a1 b1 c1 d1 1"
        for name, letter in zip(FILES, "abcd", strict=True):
            edit(tmp_path / name, f"{letter}1", f"{letter}2")
            await pool.reload()
            assert await quote(pool) == (expected := expected.replace(f"{letter}1", f"{letter}2"))


async def test_a_module_that_fails_leaves_the_old_code_until_it_is_corrected(tmp_path):
    # An import inside a function would find the namesake that another test has left in this process.
    files = {name.replace("late_", "later_"): text.replace("late_", "later_") for name, text in FILES.items()}
    async with AgentPool(write_manifest(tmp_path, MANIFEST, files), db="memory") as pool:
        edit(tmp_path / "tables/fees.py", "'c1'", "1/0")
        for count in (1, 2):
            with pytest.raises(ManifestError, match="ZeroDivisionError"):
                await pool.reload()
            assert await quote(pool) == f"a1 b1 c1 d1 {count}"
        edit(tmp_path / "tables/fees.py", "1/0", "'c3'")
        await pool.reload()
        assert await quote(pool) == "a1 b1 c3 d1 1"


async def test_a_tool_on_the_python_path_is_reloaded_too(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "src")
    files = {"src/elsewhere.py": "def quote() -> str:\n    'Give a price.'\n    return 'old'"}
    async with AgentPool(write_manifest(tmp_path, MANIFEST.replace("prices", "elsewhere"), files), db="memory") as pool:
        edit(tmp_path / "src/elsewhere.py", "old", "new")
        await pool.reload()
        assert await quote(pool) == "new"


def test_the_daemon_watches_tools_routes_and_the_sign_in_function(start_daemon, tmp_path):
    files = {
        "desk/agent.yml": f"{{model: {MODEL}, tools: [prices.quote]}}",
        **{f"desk/{name}": text for name, text in FILES.items()},
        "desk/api.py": """
            from starlette.responses import PlainTextResponse
            from starlette.routing import Route
            routes = [Route("/word", lambda request: PlainTextResponse(f"old {request.state.caller.user}"))]
        """,
        "signin.py": "from agentpool import Caller\ndef who(credential, request): return Caller('ann')",
    }
    write_manifest(tmp_path, "server: {auth: {custom: signin.who}}", files)
    daemon = start_daemon(tmp_path, "--reload", "--protocol", "rest")
    with httpx2.Client(base_url=f"{daemon.url}/api/v1/agents/desk", timeout=DEADLINE) as http:

        def said():
            return http.post("/invoke", json={"input": script(Call("quote"), Say("{result}"))}).json()["output"]

        def change(*how):
            count = daemon.log.count("Reloaded")
            edit(*how)
            wait_until(lambda: daemon.log.count("Reloaded") > count)

        assert said() == "a1 b1 c1 d1 1"
        change(tmp_path / "desk/prices.py", "a1", "a2")
        assert said() == "a2 b1 c1 d1 1"
        change(tmp_path / "desk/late_prices.py", "d1", "d2")
        assert said() == "a2 b1 c1 d2 1"
        change(tmp_path / "desk/api.py", "old", "new")
        change(tmp_path / "signin.py", "ann", "bob")
        assert http.get("/word").text == "new bob"
