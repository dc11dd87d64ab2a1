"""Knowledge and memories through REST and the command line."""

import json
from contextlib import closing

import pytest

from tests.knowledge.conftest import FILES, MANIFEST
from tests.manual.examples import assert_shows, examples, outline, sh
from tests.rest_api.client import Api
from tests.support.daemon import run_cli, wait_until, write_manifest
from tests.support.upstream import Call, Say, script
from tests.test_docs import ROOT

AUTH = """drain_timeout: 0, auth: {api_keys: [
    {key: anns-key-0123456789, user: ann, agents: [desk]},
    {key: bobs-key-0123456789, user: bob, roles: [admin]}]}"""
SERVED = MANIFEST.replace("drain_timeout: 0", AUTH).replace("[handbook]}]", "[handbook]}, {type: user_memory}]")


def api_of(daemon, user):
    return closing(Api(daemon, {"x-api-key": f"{user}s-key-0123456789"}))


def state_once_ready(api):
    return wait_until(lambda: (state := api.get("/knowledge/handbook"))["status"] == "ready" and state)


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    return start_module_daemon(SERVED, "--protocol", "rest", files={**FILES, "handbook/old.doc": "x"})


def test_a_base_is_listed_described_and_searched(daemon):
    with api_of(daemon, "ann") as ann, api_of(daemon, "bob") as bob:
        state = state_once_ready(ann)
        assert (state["files"], [failure["source"] for failure in state["failures"]]) == (3, ["handbook/old.doc"])
        assert (ann.everything("/knowledge"), len(bob.everything("/knowledge"))) == ([state], 2)
        assert [file["status"] for file in ann.everything("/knowledge/handbook/files")] == ["failed", *["indexed"] * 2]
        found = ann.get("/knowledge/handbook/search", q="returning teapots?", limit=1)
        assert [(item["source"], item["page"]) for item in found["items"]] == [("handbook/returns.md", None)]
        assert [outline(json.loads(block)) for block in examples("knowledge", "json")] == [
            outline(found),
            outline(state),
        ]
        for path, query in (("", {}), ("/files", {}), ("/search", {"q": "salary"})):
            ann.get(f"/knowledge/payroll{path}", 404, **query)
        assert "q" in ann.get("/knowledge/handbook/search", 400)["detail"]
        frames = ann.invoke_stream(script(Call("search_knowledge", query="Norway"), Say("Nine.")))
        (result,) = [frame.data["result"] for frame in frames if "result" in frame.data]
        assert [passage["source"] for passage in result["sources"]] == ["handbook/shipping/costs.txt"]


def test_users_list_and_delete_their_own_memories(daemon):
    with api_of(daemon, "ann") as ann, api_of(daemon, "bob") as admin:
        ann.invoke(script(*(Call("remember", text=text) for text in "abc"), Say("Noted.")))
        memories = ann.everything("/memories")
        assert ([memory["text"] for memory in memories], admin.everything("/memories")) == (["c", "b", "a"], [])
        admin.send("DELETE", f"/memories/{memories[0]['id']}", 404)
        ann.send("DELETE", f"/memories/{memories[0]['id']}", 204)
        assert ann.everything("/memories") == memories[1:]
        assert memories[1]["created_at"] in admin.http.get("/users/ann/export").text
        assert admin.http.delete("/users/ann").is_success
        assert ann.everything("/memories") == []


@pytest.mark.slow
def test_the_manuals_commands_index_and_search(tmp_path):
    write_manifest(tmp_path, examples("knowledge", "yaml")[0], {**FILES, "handbook/old.doc": "x"})
    assert_shows(examples("knowledge", "text")[0], sh(examples("knowledge", "sh")[0], tmp_path))


@pytest.mark.soak
def test_the_command_deletes_the_index_of_a_base_that_is_gone(config):
    assert [state["chunks"] for state in json.loads(run_cli("knowledge", "index", config, "--json").stdout)] == [3, 1]
    config.write_text(config.read_text().replace("  payroll: {paths: [payroll]}\n", "").replace(", payroll]", "]"))
    assert "Deleted the index of payroll" in run_cli("knowledge", "index", config).stderr
    unknown = run_cli("knowledge", "search", config, "payroll", "salary")
    assert (unknown.returncode, "Available: handbook" in unknown.stderr) == (2, True)


@pytest.mark.soak
def test_indexing_goes_on_after_a_kill(start_daemon, store):
    files = {f"handbook/{file}.md": "\n".join(f"# {n}\nf{file}n{n}" for n in range(200)) for file in range(40)}
    daemon = start_daemon(SERVED, "--protocol", "rest", "--db", store.url, files={**FILES, **files})
    wait_until(lambda: store.sql("SELECT count(*) FROM knowledge_chunks")[0][0] > 300)
    daemon.kill()
    before = set(store.sql("SELECT number FROM knowledge_chunks"))
    assert len(before) < 8000
    daemon.restart()
    with api_of(daemon, "ann") as ann:
        assert state_once_ready(ann)["chunks"] == 8003
    assert before < set(store.sql("SELECT number FROM knowledge_chunks"))


@pytest.mark.soak
def test_the_demo_answers_from_its_handbook():
    done = run_cli("run", ROOT / "configs/demo.yml", "desk", "Can I return a teapot?", "--db", "memory")
    assert ("demo_handbook/returns.md" in done.stdout, "30 days" in done.stdout) == (True, True), done.stderr
