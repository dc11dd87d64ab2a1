"""What the file tools show to whom: a toolset's root, the pool's own code, and what `.gitignore` lists."""

import py_compile

import anyio
import pytest

from agentpool import AgentPool, Caller, ManifestError
from tests.support.daemon import write_manifest
from tests.support.programs import require
from tests.support.tool_calls import result_of, results_of
from tests.support.upstream import Call

GUEST = Caller("guest")
MANIFEST = """
model_variants:
  house: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}", api_key: sk-0123456789abcdef}
server: {drain_timeout: 0}
catalogue:
  mcp_servers: [{command: python, args: [crm_server.py], envFile: crm.env, enabled: false}]
agents:
  desk: {model: house, requires_tool_confirmation: never, tools: [{type: file_access}, billing.price]}
  help: {model: house, requires_tool_confirmation: never, tools: [{type: file_access, root: help}]}
"""
CODE = {
    "billing.py": '''
        import colorsys
        from rules import margins

        def price() -> int:
            """Give the price. NEEDLE"""
            import late
            return late.PRICE
    ''',
    "rules/__init__.py": "# NEEDLE",
    "rules/margins.py": "from . import floor  # NEEDLE",
    "rules/floor.py": "# NEEDLE",
    "late.py": "PRICE = 7  # NEEDLE",
    "billing.py.bak": "# NEEDLE",
    "crm_server.py": "import crm_tables  # NEEDLE",
    "crm_tables.py": "# NEEDLE",
}
ENV_FILES = {".env": "A=NEEDLE", "crm.env": "B=NEEDLE"}
OTHERS = {"example.py": "# NEEDLE", "help/returns.md": "NEEDLE", "compose.yml": "NEEDLE: sk-0123456789abcdef"}


@pytest.fixture
async def pool(tmp_path):
    async with AgentPool(write_manifest(tmp_path, MANIFEST, CODE | OTHERS | ENV_FILES)) as pool:
        yield pool


@pytest.mark.slow
async def test_the_pools_code_is_refused_to_a_caller_who_is_not_an_admin(pool, tmp_path):
    (tmp_path / "link.txt").symlink_to(tmp_path / "billing.py")
    compiled = py_compile.compile(tmp_path / "billing.py", tmp_path / "__pycache__" / "billing.cpython-311.pyc")
    private = [*CODE, "link.txt", "help/../late.py", str(compiled), "compose.yml", *ENV_FILES, ".agentpool/agents.db"]
    calls = [Call("read", filePath=name) for name in private] + [Call("grep", pattern=".", path=n) for n in private]
    calls += [Call("edit", filePath=name, oldString="NEEDLE", newString="x") for name in private]
    in_their_place = ["billing/__init__.py", "colorsys.py", "late.pyc", "late.abi3.so"]
    calls += [Call("write", filePath=name, content="x") for name in (*private, *in_their_place)]
    for result in await in_batches(pool, calls):
        assert (result.outcome, "is private" in result.content) == ("failed", True), result


async def in_batches(pool, calls):
    batches = (calls[start : start + 20] for start in range(0, len(calls), 20))
    return [result for batch in batches for result in await results_of(pool, *batch, caller=GUEST)]


async def test_searches_show_the_pools_code_only_to_an_admin(pool):
    calls = Call("grep", pattern="NEEDLE"), Call("glob", pattern="*.py"), Call("list", path="rules")
    grep, glob, listed = (result.content for result in await results_of(pool, *calls, caller=GUEST))
    assert grep.splitlines() == ["example.py:1: # NEEDLE", "help/returns.md:1: NEEDLE"]
    assert glob.splitlines() == ["example.py", "mcp_server.py", "shop.py"]
    assert ".py" not in listed.replace("__pycache__", "")
    found = (await result_of(pool, calls[0])).content
    assert {line.partition(":")[0] for line in found.splitlines()} == {*CODE, *OTHERS}


async def test_no_caller_reads_a_daemons_admin_key(pool, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (key := tmp_path / "state/agentpool/admin-keys/127.0.0.1-8000").parent.mkdir(parents=True)
    key.write_text("ADMIN")
    read, grep = await results_of(pool, Call("read", filePath=str(key)), Call("grep", pattern="ADMIN"))
    assert ("is private" in read.content, grep.content) == (True, "No line matches.")


async def test_no_one_but_an_admin_adds_an_agent_to_a_folder_of_agents(tmp_path):
    desk = (
        '{model: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}"}, '
        "requires_tool_confirmation: never, tools: [{type: file_access}]}"
    )
    write_manifest(tmp_path, "{}", {"desk/agent.yml": desk, "desk/config.py": "import helper", "desk/helper.py": ""})
    async with AgentPool(tmp_path, db="memory") as pool:
        names = ["new/agent.py", "new/agent.yml", "desk/api.py", "desk/helper.py", "desk/notes.md"]
        results = await results_of(pool, *(Call("write", filePath=name, content="") for name in names), caller=GUEST)
    assert [result.outcome for result in results] == ["failed"] * 4 + ["success"]


@pytest.mark.parametrize("options", [{}, {"caller": GUEST}], ids=["admin", "guest"])
async def test_a_root_is_all_that_the_tools_reach(pool, tmp_path, options):
    (tmp_path / "help" / "up").symlink_to(tmp_path)
    inside = Call("read", filePath="returns.md"), Call("grep", pattern="NEEDLE"), Call("glob", pattern="*")
    outside = [Call("read", filePath=name) for name in ("../example.py", str(tmp_path / "example.py"), "up/example.py")]
    outside += [Call("write", filePath="../new.txt", content="x"), Call("list", path="..")]
    results = await results_of(
        pool, *inside, *outside, Call("write", filePath="a", content="x"), node="help", **options
    )
    assert [result.content for result in results[:3]] == ["1\tNEEDLE", "returns.md:1: NEEDLE", "returns.md"]
    assert all("is outside" in result.content for result in results[3:-1])
    assert (tmp_path / "help" / "a").read_text() == "x"


def test_a_root_that_is_not_there_is_a_mistake(tmp_path):
    with pytest.raises(ManifestError, match="there is no folder"):
        AgentPool(write_manifest(tmp_path, MANIFEST, CODE | ENV_FILES))


async def test_searches_skip_what_git_ignores(pool, tmp_path):
    repository = tmp_path / "help"
    rules = {
        ".gitignore": "build/\n*.log\n!keep.log\n/top.txt\nbad\\\n!\ndocs/**/draft*\n",
        "src/.gitignore": "!b.log\r\ngen",
    }
    names = "build/a build/deep/b a.log keep.log top.txt src/top.txt"
    names += " src/a.log src/b.log src/gen/c src/build docs/x/draft1 mine"
    git = [require("git", "it says what is ignored"), "-C", repository, "-c", "core.excludesFile="]
    await anyio.run_process([*git, "init", "-q"])
    for name, text in (dict.fromkeys(names.split(), "HAY") | rules | {".git/info/exclude": "mine"}).items():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).write_text(text)
    kept = await anyio.run_process([*git, "ls-files", "-o", "--exclude-standard"])

    searches = [Call("glob", pattern="*", path=path) for path in (".", "src", "build")]
    results = await results_of(
        pool, *searches, Call("grep", pattern="HAY"), Call("read", filePath="a.log"), node="help"
    )
    everywhere, in_src, asked_for, lines, read = (set(result.content.splitlines()) for result in results)
    assert everywhere == set(kept.stdout.decode().split())
    assert in_src == {name for name in everywhere if name.startswith("src/")}
    assert lines == {f"{name}:1: HAY" for name in ("keep.log", "src/top.txt", "src/b.log", "src/build")}
    assert (asked_for, read) == ({"build/a", "build/deep/b"}, {"1\tHAY"})


async def test_grep_searches_all_of_a_very_long_line(pool, tmp_path):
    (tmp_path / "help" / "one-line.json").write_text("x" * 9_997 + "first" + "x" * 30_000 + "last")
    calls = (Call("grep", pattern=pattern, path="one-line.json") for pattern in ("first", "last", "^first"))
    across, at_the_end, anchored = (result.content for result in await results_of(pool, *calls, node="help"))
    assert across == at_the_end == f"one-line.json:1: {'x' * 300}…"
    assert anchored.startswith("No line matches.\n(1 very long lines")
