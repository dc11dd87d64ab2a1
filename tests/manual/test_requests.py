"""The manual's requests, sent to one daemon: the demo, with the agents that other pages define."""

import json
import subprocess

import httpx2
import pytest
import yaml

from tests.manual.examples import assert_shows, examples, outline, sh
from tests.support.daemon import AGENTPOOL, DEADLINE, child_env, demo_files, wait_until, write_manifest
from tests.support.programs import NODE, NODE_FOLDER, require
from tests.test_docs import ROOT

pytestmark = pytest.mark.slow

DRAFT = {
    "name": "payments",
    "description": "Watches payments.",
    "system_prompt": "Count the errors.",
    "cron": "0 0 29 2 *",
    "alert": {"metric": "error_rate", "operator": "gt", "threshold": 5},
    "suggested_query": "How many?",
}


@pytest.fixture(scope="module")
def daemon(start_module_daemon, upstream):
    for program in ("curl", "jq"):
        require(program, "the manual uses it")
    manifest = yaml.safe_load((ROOT / "configs/demo.yml").read_text(encoding="utf-8"))
    automation, prompts = (yaml.safe_load(examples(page, "yaml")[0]) for page in ("automation", "prompts"))
    agents, variants = manifest["agents"], manifest["model_variants"]
    agents["monitor"] = automation["agents"]["monitor"] | {"model": {"rules": [{"reply": {"error_rate": 1}}]}}
    agents["desk"]["prompt_versions"] = prompts["agents"]["desk"]["prompt_versions"] | {"split": {}}
    variants |= {"large": variants["scripted_desk"], "scripted_builder": {"rules": [{"reply": DRAFT}]}}
    manifest["responses"] |= automation["responses"]
    manifest["server"] = {"allow_private_urls": True, "roots": [".", str(NODE_FOLDER)]}
    return start_module_daemon(
        json.dumps(manifest),
        *(f"--protocol={name}" for name in ("rest", "openai", "opencode", "acp", "a2a")),
        "--log-format=json",
        files=demo_files(),
        env={"ALERT_URL": upstream.url, "AGENTPOOL_LOCAL_ADMIN": "0"},
    )


@pytest.fixture(scope="module")
def api(daemon):
    with httpx2.Client(base_url=f"{daemon.url}/api/v1", timeout=DEADLINE) as api:
        yield api


@pytest.fixture
def curl(daemon, tmp_path):
    """Runs a block, and gives the JSON of each response."""
    return lambda block, **env: [json.loads(line) for line in sh(block, tmp_path, daemon, **env).splitlines() if line]


def test_chat_completions_answers_and_asks(curl):
    [request], [question] = examples("openai", "sh"), examples("openai", "text")
    [answer], [asking] = curl(request), curl(request.replace("Where is order 7?", "Refund order 7"))
    assert "is on its way" in answer["choices"][0]["message"]["content"]
    assert_shows(question.replace("01a2", ""), asking["choices"][0]["message"]["content"])


def test_rest_gives_the_run_and_the_events_that_are_shown(curl, api):
    [request], [shown], [event] = (examples("rest", language) for language in ("sh", "json", "text"))
    [run] = curl(request)
    for field in ("approvals", "interrupts"):
        [whole], [abridged] = run[field], json.loads(shown)[field]
        run[field] = [{key: whole[key] for key in abridged}]
    assert (run["status"], outline(run)) == ("waiting", outline(json.loads(shown)))
    assert_shows(event, api.post("/agents/desk/invoke/stream", json={"input": "Where is order 7?"}).text)


def test_the_catalogue_lists_what_is_shown(api):
    [tool] = api.get("/tools", params={"q": "find_order"}).json()["items"]
    [shown] = map(json.loads, examples("stored-agents", "json"))
    assert tool.keys() == shown.keys()
    assert all(tool[key] == shown[key] for key in shown.keys() - {"description", "parameters"})


def test_a_log_line_has_the_fields_that_are_shown(daemon, api):
    run = api.post("/agents/desk/invoke", json={"input": "Hello"}).json()
    [shown] = map(json.loads, examples("observability", "json"))
    line = wait_until(lambda: next((line for line in daemon.log.splitlines() if run["run_id"] in line), None))
    assert (json.loads(line).keys(), json.loads(line)["message"]) == (shown.keys(), shown["message"])


def test_a_run_is_counted_in_the_metrics(daemon, tmp_path):
    """Other tests' runs are counted too."""
    printed = sh(examples("observability", "sh")[0], tmp_path, daemon)
    assert_shows(examples("observability", "text")[0].replace("1.0", "….0"), printed)


def test_the_demos_desk_is_served_as_a_remote_agent(daemon, tmp_path):
    write_manifest(tmp_path, examples("external-agents", "yaml")[0].replace("http://127.0.0.1:8000", daemon.url))
    assert "is on its way" in sh(examples("external-agents", "sh")[0], tmp_path)


def test_the_debugger_pauses_edits_continues_and_reruns(curl, daemon):
    [commands] = examples("debugger", "sh")
    checkpoints, edited, continued, rerun = curl(commands.replace("127.0.0.1-8000", f"127.0.0.1-{daemon.port}"))
    assert [(item["step"], item["status"]) for item in checkpoints["items"]][-1] == ("check", "paused")
    assert (edited["edited"], continued["status"]) == (True, "completed")
    assert rerun["run_id"] != continued["run_id"] and "Thank you for order 9." in rerun["output"]


def test_a_trigger_is_tried_and_listed(curl):
    [commands] = examples("automation", "sh")
    run, executions = curl(commands)
    assert run["output"] == {"error_rate": 1}
    assert run["run_id"] in [execution["run_id"] for execution in executions["items"]]


def test_a_version_is_chosen_and_its_run_corrected(curl, api):
    ask, correct = examples("prompts", "sh")
    curl(ask)
    [run] = [run for run in api.get("/runs?agent=desk").json()["items"] if run["prompt_version"] == "brief"]
    [feedback] = curl(correct.replace("run_…", run["run_id"]))
    assert (feedback["prompt_version"], feedback["correction"]) == ("brief", "In Leeds.")


def test_a_described_agent_is_stored(curl, api, upstream):
    curl(examples("stored-agents", "sh")[0], DISCORD_URL=upstream.url)
    stored = api.get("/agents/payments/definition").json()
    assert (stored["agent"]["status"], stored["agent"]["alert"]["format"]) == ("active", "discord")


def test_opencodes_sdk_gets_an_answer(daemon):
    [code] = examples("opencode", "js")
    code = code.replace("http://127.0.0.1:8000", daemon.url) + "console.log(JSON.stringify(answer.parts));"
    require(NODE_FOLDER / "node_modules" / ".bin" / "conformance", "scripts/test installs the npm clients")
    command = [NODE, "--input-type=module", "--eval", code]
    done = subprocess.run(command, cwd=NODE_FOLDER, env=child_env(), capture_output=True, text=True, timeout=DEADLINE)
    assert "I am a scripted model" in done.stdout, done.stderr


@pytest.mark.sample()
@pytest.mark.parametrize(("page", "number"), [("acp", 0), ("acp", 1), ("mcp", 0)])
def test_a_clients_settings_start_a_server(daemon, page, number):
    settings = examples(page, "json")[number].replace("http://127.0.0.1:8000", daemon.url)
    settings = settings.replace("/path/to/bin/agentpool", AGENTPOOL).replace("/path/to/agents.yml", str(daemon.config))
    [servers] = json.loads(settings).values()
    command = [servers["agentpool"]["command"], *servers["agentpool"]["args"]]
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "manual", "version": "1"}}
    params = hello if page == "mcp" else {"protocolVersion": 1}
    request = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": params}
    env = child_env({"ALERT_URL": daemon.url})
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env, text=True) as server:
        print(json.dumps(request), file=server.stdin, flush=True)
        assert json.loads(server.stdout.readline())["result"]["protocolVersion"] == params["protocolVersion"]
