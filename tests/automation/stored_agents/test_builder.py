import json
import sqlite3
import stat
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from agentpool.manifest import load_manifest
from tests.automation.receiver import receiving
from tests.automation.stored_agents.shop import DESIGN, SENTENCE, UserApi
from tests.support.daemon import run_cli, wait_until
from tests.support.upstream import Call, Hold, HttpError, Output, script

PARSE = "/agent-builder/parse"


def described(*designs):
    return f"{SENTENCE} {script(*map(Output, designs))}"


def test_a_description_gives_a_draft_and_saves_nothing(as_user, upstream):
    bob, description = as_user("bob"), described(DESIGN)
    before = bob.listed(), bob.get("/sessions")
    draft = bob.post(PARSE, description=description, timezone="Europe/Oslo")
    agent = draft["agent"]
    assert (agent["name"], agent["status"], agent["tools"]) == ("payment-monitor", "draft", ["count_errors"])
    assert (agent["schedule"]["cron"], agent["schedule"]["prompt"]) == ("*/15 * * * *", draft["suggested_query"])
    assert draft["schedule_label"] == "Every 15th minute of every hour (Europe/Oslo)"
    assert draft["missing"] == ["alert.webhook"]
    assert (bob.listed(), bob.get("/sessions")) == before
    (request,) = upstream.requests_for(description)
    told = request.messages[0]["content"]
    assert (request.model, "count_errors" in told, "purge" in told) == ("builder", True, False)


@pytest.mark.parametrize(
    ("mistake", "told"),
    [
        ({"tools": ["purge"]}, "no tool 'purge'"),
        ({"cron": "every hour"}, "is not a cron schedule"),
        ({"cron": None}, "checked on a schedule"),
        ({"timezone": "Mars/Olympus"}, "is not a time zone"),
    ],
)
def test_the_model_is_asked_to_correct_a_draft_that_could_not_be_saved(ann, upstream, mistake, told):
    description = described({**DESIGN, **mistake}, {**DESIGN, "name": "desk"})
    assert ann.post(PARSE, description=description)["agent"]["name"] == "desk-2"
    assert told in json.dumps(upstream.requests_for(description)[1].messages[-1])


def test_each_of_the_builders_requests_is_in_the_callers_ledger(ann):
    def requests():
        return sum(row["requests"] for row in ann.get("/usage", group_by="user", agent="agent-builder")["items"])

    before = requests()
    ann.post(PARSE, description=described({**DESIGN, "cron": None}, DESIGN))
    assert requests() == before + 2


def test_no_draft_is_an_error(ann, as_user):
    ann.post(PARSE, 502, description=described(*[{**DESIGN, "cron": "often"}] * 4))
    ann.post(PARSE, 502, description=script(HttpError(401)))
    assert "description" in ann.post(PARSE, 400, description=" ")["detail"]
    as_user("guest").post(PARSE, 403, description=SENTENCE)


@pytest.mark.slow
def test_init_writes_a_manifest_in_which_the_models_words_stay_text(tmp_path, upstream):
    design = {**DESIGN, "tools": [], "system_prompt": "Never say ${HOME}."}
    options = ["--model", "openai-chat:builder", "--webhook", "http://127.0.0.1:9/hook", "--format", "discord"]
    env = {"OPENAI_BASE_URL": upstream.url, "OPENAI_API_KEY": "unused"}
    done = run_cli("init", tmp_path, "--describe", described(design), *options, input="y\n", env=env)
    assert (done.returncode, "Every 15th minute of every hour (UTC)" in done.stdout) == (0, True), done.stderr
    agent = load_manifest(tmp_path / "agents.yml").agents["payment-monitor"]
    assert (agent.system_prompt[0].content, agent.triggers[0].schedule) == ("Never say ${HOME}.", "*/15 * * * *")
    assert (agent.alerts[0].webhook, agent.alerts[0].format) == ("http://127.0.0.1:9/hook", "discord")
    assert agent.output_type.response_schema.fields["error_rate"].type == "float | None"
    assert stat.S_IMODE((tmp_path / ".env").stat().st_mode) == 0o600


@pytest.mark.soak
def test_init_stores_an_agent_beside_a_manifest_only_once_it_is_confirmed(daemon, as_user):
    command = "init", daemon.config, "--describe", described({**DESIGN, "name": "from-init", "alert": None})
    refused = run_cli(*command, input="n\n")
    assert (refused.returncode, "Nothing was saved" in refused.stderr) == (1, True)
    assert "from-init" not in as_user("local").listed()
    done = run_cli(*command, "--yes", "--webhook", "http://127.0.0.1:9/hook")
    assert ("Stored from-init, with the status active." in done.stdout, "has no alert" in done.stderr) == (True, True)
    assert as_user("local").invoke("Hi", agent="from-init")["output"] == "large says: Hi"  # an admin made it
    as_user("local").send("DELETE", "/agents/from-init", 204)


@pytest.mark.soak
def test_a_drafted_agent_sends_one_alert_though_one_of_two_processes_is_killed(daemon, start_daemon, upstream):
    doomed, survivor = start_daemon(daemon.config, "--protocol", "rest"), daemon
    hold = Hold("", then=Output({"summary": "Cards are failing.", "error_rate": 7.5}))
    query = script(Call("find_order", order_id=1), hold)
    design = {**DESIGN, "tools": ["find_order"], "suggested_query": query}
    with receiving() as receiver, closing(UserApi(doomed, "ann")) as first, closing(UserApi(survivor, "ann")) as second:
        agent = first.post(PARSE, description=described(design))["agent"]
        # One tick and no cooldown, so that nothing can hide a lost alert or a second one.
        tick = datetime.now(UTC) + timedelta(seconds=10)
        agent["schedule"]["cron"] = f"{tick.second} {tick.minute} {tick.hour} {tick.day} {tick.month} *"
        agent["alert"] |= {"webhook": f"{receiver.url}/hook", "cooldown": 0}
        name = first.create(**{**agent, "status": "active"})
        assert name in second.listed()

        wait_until(lambda: upstream.is_holding(hold))
        if not _has_the_run(doomed):
            doomed, second = survivor, first
        doomed.kill()
        wait_until(lambda: upstream.hung_up(hold))
        upstream.release(hold)

        def delivered():
            executions = second.get(f"/agents/{name}/executions")["items"]
            return executions if [alert["delivery"] for alert in executions[0]["alerts"]] == ["sent"] else None

        (execution,) = wait_until(delivered)
        doomed.restart()
        assert len(second.get(f"/agents/{name}/executions")["items"]) == 1
        second.send("DELETE", f"/agents/{name}", 204)
    assert (execution["status"], execution["alert_fired"], execution["tools"]) == ("completed", True, {"find_order": 1})
    (notice,) = (post.body for post in receiver.posts["hook"])
    assert (notice["event"], notice["agent"], notice["value"]) == ("alert", "payment-monitor", 7.5)


def _has_the_run(daemon):
    with closing(sqlite3.connect(daemon.folder / ".agentpool/agents.db")) as database:
        query = "SELECT pid FROM runs JOIN processes ON processes.id = process_id WHERE status = 'running'"
        return database.execute(query).fetchall() == [(daemon.pid,)]
