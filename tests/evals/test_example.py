"""`agentpool eval` and `agentpool optimize`, including the example in docs/guides/evals.md."""

import ast
import csv
import json
import re
import subprocess
from pathlib import Path

import httpx2
import pytest

from agentpool.evals import Dataset
from agentpool.manifest import load_manifest
from tests.support.daemon import run_cli, shell_env, wait_until, write_manifest
from tests.support.programs import require
from tests.support.upstream import Request, Say, text_of

PAGE = (Path(__file__).parents[2] / "docs/guides/evals.md").read_text(encoding="utf-8")
TEAMS = {"invoice": "billing", "parcel": "shipping"}
TICKETS = {f"Ticket {number}: my {thing} is wrong": team for number in range(6) for thing, team in TEAMS.items()}


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


@pytest.fixture
def models(monkeypatch, upstream):
    """`small` is terse only if its prompt or temperature says so. `large` finds that rule only in failing cases."""

    def step(request):
        if request.model == "large":
            brief = json.loads(request.prompt)
            terse = all(case["expected_output"] in case["output"].split() for case in brief["failed_cases"])
            return Say(brief["prompt"] + " Answer in one word." * (terse and bool(brief["failed_cases"])))
        team = next(team for thing, team in TEAMS.items() if thing in request.prompt)
        terse = "one word" in text_of(request.messages[0]) or request.body.get("temperature") == 0
        return Say(team if terse else f"The {team} team should.")

    monkeypatch.setattr(Request, "step", step)
    return {"MODEL_URL": upstream.url}


@pytest.mark.slow
def test_corrections_become_a_served_version_and_the_test_split_stays_unseen(start_daemon, models, upstream):
    require("curl", "the example uses it")
    daemon = start_daemon(blocks("yaml")[0], "--protocol", "rest", "--reload", env=models)
    correct, improve, ask = blocks("sh")

    def sh(commands, **variables):
        commands = commands.replace("localhost:8000", f"127.0.0.1:{daemon.port}")
        env = shell_env(models | variables)
        done = subprocess.run(["sh", "-ec", commands], cwd=daemon.folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    with httpx2.Client(base_url=f"{daemon.url}/api/v1", timeout=60) as api:
        for ticket, team in TICKETS.items():
            run = api.post("/agents/triage/invoke", json={"input": ticket}).json()
            sh(correct.replace("billing", team), RUN=run["run_id"])
        start = len(upstream.requests)
        printed = sh(improve)
        requests = upstream.requests[start + len(TICKETS) :]
        wait_until(lambda: len(api.get("/agents/triage/prompts").json()["items"]) == 2)
        served = json.loads(sh(ask))
        unasked = api.post("/agents/triage/invoke", json={"input": "My invoice is wrong"}).json()

    assert "triage: score 0.000, 0 of 12 passed" in printed
    assert "before: score 0.000" in printed and "after:  score 1.000" in printed
    assert (served["output"], served["prompt_version"]) == ("billing", "v2")
    assert (unasked["output"], unasked["prompt_version"]) == ("The billing team should.", "base")

    dataset = Dataset.load(daemon.folder / "cases.jsonl")
    assert {case.input: case.expected_output for case in dataset} == TICKETS and dataset.test
    search, final = requests[: -2 * len(dataset.test)], requests[-2 * len(dataset.test) :]
    assert [request.model for request in search].count("large") == 1
    assert not any(case.input in json.dumps(request.body) for case in dataset.test for request in search)
    assert {request.prompt for request in final} == {case.input for case in dataset.test}


@pytest.mark.slow
def test_a_grid_adds_its_winner_to_a_folders_file_and_overwrites_nothing(tmp_path, models):
    prompts = {"system": "Sort it.", "prompt_versions": {"versions": {"v3": "Costs ${5}."}, "split": {"v3": 1}}}
    files = {
        "triage/agent.yml": 'model: {identifier: "openai:small", base_url: "${MODEL_URL}", temperature: 1}',
        "triage/prompts.json": json.dumps(prompts),
        "cases.csv": "input;expected_output;split\nan invoice;billing;train\na parcel;shipping;test\n",
    }
    write_manifest(tmp_path, "name: folder", files)
    options = "--optimizer", "grid", "--setting", "temperature=0.5,0", "--promote", "--json"
    done = run_cli("optimize", tmp_path, "triage", tmp_path / "cases.csv", *options, env=models)
    result = json.loads(done.stdout)
    assert [trial["train_score"] for trial in result["trials"]] == [0, 0, 1, 0, 1]
    assert (result["version"], result["before"]["score"], result["after"]["score"]) == ("v4", 0, 1)

    config = load_manifest(tmp_path, allow_unset=True).agents["triage"].prompt_versions
    assert (config.default, config.split, config.versions["v4"].settings.temperature) == ("v4", {}, 0)
    assert config.versions["v3"].system_prompt[0].content == "Costs ${5}."


@pytest.mark.slow
def test_eval_writes_reports_that_keep_text_as_text_and_fails_below_the_minimum(tmp_path):
    texts = ["<script>alert(1)</script>", "=1+1", " @SUM(A1)"]
    cases = "".join(json.dumps({"name": text, "input": text, "expected_output": "=1+1"}) + "\n" for text in texts)
    files = {"cases.jsonl": cases, "checks.py": "def short(attempt): return len(attempt.output) < 5"}
    config = write_manifest(tmp_path, 'agents: {echo: {model: {rules: [{reply: "{input}"}]}}}', files)
    reports = [option for kind in ("json", "html", "csv") for option in ("--report", f"out.{kind}")]
    metrics = "--metric", "exact_match", "--metric", "checks:short"
    done = run_cli("eval", config, "echo", "cases.jsonl", *reports, *metrics, "--min-score", "0.5", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (1, "Error: The score 0.333333 is below 0.5.\n")
    assert "exact_match 0.333, short 0.333" in done.stdout
    assert [case["output"] for case in json.loads((tmp_path / "out.json").read_text())["cases"]] == texts
    page = (tmp_path / "out.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines()))
    assert [row["output"] for row in rows] == [texts[0], "'=1+1", "' @SUM(A1)"]
    assert [row["name"] for row in rows] == [texts[0], "'=1+1", "'@SUM(A1)"]
    assert not (tmp_path / ".agentpool").exists()


async def test_the_python_example_runs(capsys):
    await eval(compile(blocks("python")[0], "evals.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), {})
    assert capsys.readouterr().out == "0.0 {'factor': 3} 1.0\n"
