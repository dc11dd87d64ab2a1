"""Usage, budgets and runs through REST and the command line, and the refusal as the SDKs see it."""

import csv
import json
from datetime import UTC, datetime, timedelta

import anthropic
import httpx2
import openai
import pytest

from agentpool.messages import Usage
from agentpool.store import ledger
from agentpool.store.ledger import LedgerEntry, UsageQuery
from tests.spend.pools import ADA, CENT, manifest
from tests.support.daemon import DEADLINE, run_cli, wait_until

KEYS = [
    {"key": "admin" * 8, "user": "admin", "roles": ["admin"]},
    {"key": "ada" * 8, "user": "ada", "budget": "0.02/month"},
    {"key": "=sum" * 8, "user": "=sum"},
    {"key": "eve" * 8, "user": "eve", "workspace": "other", "roles": ["admin"]},
]


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    config = manifest({"per_user": "1/day", "per_workspace": "500/month"}, server={"auth": {"api_keys": KEYS}})
    daemon = start_module_daemon(
        json.dumps(config), "--protocol", "rest", "--protocol", "openai", "--log-level", "info"
    )
    for user in ("ada", "ada", "=sum", "eve"):
        assert ask(daemon, user, "POST", "agents/desk/invoke", json={"input": "Hello"}).json()["status"] == "completed"
    return daemon


def ask(daemon, user, method, path, **options):
    headers = {"authorization": f"Bearer {user * 8}"}
    return httpx2.request(method, f"{daemon.url}/api/v1/{path}", headers=headers, timeout=DEADLINE, **options)


def items(daemon, user, path, *fields):
    found = ask(daemon, user, "GET", path).raise_for_status().json()["items"]
    return [tuple(item[name] for name in fields) for item in found]


async def test_any_period_adds_up_to_its_requests(store):
    start = datetime(2026, 3, 1, tzinfo=UTC)
    times = [start + timedelta(hours=hours) for hours in range(0, 96, 6)]
    bounds = [None, *(start + timedelta(hours=hours) for hours in (-5, 0, 7, 13, 24, 30, 72, 80))]
    async with store.open() as database:
        await database.write(
            ledger.append, [LedgerEntry(ADA, "desk", "m", None, Usage(1, cost=0.1), False, at) for at in times]
        )
        for since in [*bounds, datetime.min.replace(tzinfo=UTC)]:
            for until in [*bounds, datetime.max.replace(tzinfo=UTC)]:
                days = [at.date() for at in times if (since or at) <= at and (until is None or at < until)]
                found = await database.read(ledger.report, "default", UsageQuery(since=since, until=until))
                expected = [(day, days.count(day), days.count(day) / 10) for day in sorted(set(days))]
                assert [(item.day, item.requests, item.cost) for item in found] == expected


def test_an_admin_sees_the_workspace_and_a_user_their_own(daemon):
    fields = "user", "requests", "input_tokens", "output_tokens", "cost"
    assert items(daemon, "admin", "usage?group_by=user", *fields) == [
        ("ada", 2, 20, 10, 0.02),
        ("=sum", 1, 10, 5, CENT),
    ]
    assert items(daemon, "ada", "usage?group_by=key", "key", "cost") == [("manifest:ada", 0.02)]
    assert items(daemon, "eve", "usage?group_by=agent,model", "agent", "model", "requests") == [("desk", "desk", 1)]
    assert items(daemon, "admin", "usage?group_by=model&user=ada&since=2020-01-01", "requests") == [(2,)]
    assert items(daemon, "admin", "usage?until=2020-01-01", "requests") == []
    assert ask(daemon, "ada", "GET", "usage?user=admin").status_code == 403
    assert ask(daemon, "admin", "GET", "usage?group_by=colour").status_code == 400


def test_a_report_comes_in_pages_or_whole_as_csv(daemon):
    first = ask(daemon, "admin", "GET", "usage?group_by=user&limit=1").json()
    assert items(daemon, "admin", f"usage?group_by=user&after={first['next']}", "user") == [("=sum",)]
    rows = list(
        csv.DictReader(ask(daemon, "admin", "GET", "usage?group_by=day,user&limit=1&format=csv").text.splitlines())
    )
    assert [(row["user"], row["cost"]) for row in rows] == [("ada", "0.02"), ("'=sum", "0.01")]
    assert datetime.strptime(rows[0]["day"] + "Z", "%Y-%m-%d%z") <= datetime.now(UTC)


def test_budgets_show_their_spending(daemon):
    fields = "scope", "name", "limit", "spent"
    own = [("key", "manifest:ada", 0.02, 0.02), ("user", "ada", 1, 0.02)]
    others = [("user", "=sum", 1, CENT)]
    assert items(daemon, "admin", "budgets", *fields) == [("workspace", "default", 500, 0.03), *own, *others]
    assert items(daemon, "ada", "budgets", *fields) == own


def test_rest_says_when_a_spent_budget_renews(daemon):
    [(renews_at,)] = items(daemon, "ada", "budgets?scope=key", "renews_at")
    refused = ask(daemon, "ada", "POST", "agents/desk/invoke", json={"input": "Hello"})
    assert (refused.status_code, refused.json()["code"]) == (429, "budget_exceeded")
    assert refused.json()["detail"] == f"This key's budget of $0.02/month is spent. It renews at {renews_at}."
    wait = datetime.fromisoformat(renews_at) - datetime.now(UTC)
    assert int(refused.headers["retry-after"]) == pytest.approx(wait.total_seconds(), abs=DEADLINE)


@pytest.mark.parametrize("sdk", [openai, anthropic], ids=["openai", "anthropic"])
def test_the_sdks_do_not_retry_a_refusal(daemon, sdk):
    sent = []
    http = sdk.DefaultHttpxClient(event_hooks={"request": [sent.append]})
    options = {"api_key": "ada" * 8} if sdk is openai else {"auth_token": "ada" * 8}
    with (
        sdk.Client(base_url=daemon.url, http_client=http, **options) as client,
        pytest.raises(sdk.RateLimitError) as raised,
    ):
        client.post("/v1/responses", body={"model": "desk", "input": "Hello", "stream": True}, cast_to=object)
    assert (raised.value.response.json()["error"]["code"], len(sent)) == ("budget_exceeded", 1)


def test_the_commands_report_every_workspace(daemon):
    table = run_cli("usage", daemon.config, "--group-by", "user").stdout.splitlines()
    assert [line.split() for line in table[1:]] == [
        ["default", "ada", "2", "20", "10", "0.02"],
        ["default", "=sum", "1", "10", "5", "0.01"],
        ["other", "eve", "1", "10", "5", "0.01"],
    ]
    budgets = json.loads(run_cli("budgets", daemon.config, "--workspace", "other", "--json").stdout)
    assert [(each["name"], each["spent"]) for each in budgets] == [("other", CENT), ("eve", CENT)]


def test_runs_are_listed_shown_and_logged_with_their_user_and_cost(daemon):
    [run] = json.loads(run_cli("runs", daemon.config, "--user", "eve", "--json").stdout)
    assert (run["workspace"], run["status"], run["input_tokens"], run["cost"]) == ("other", "completed", 10, CENT)
    assert "output:        desk says: Hello\n" in run_cli("runs", "show", daemon.config, run["run_id"]).stdout
    line = wait_until(lambda: next((line for line in daemon.log.splitlines() if run["run_id"] in line), None))
    assert line.endswith("user=eve workspace=other input_tokens=10 output_tokens=5 cost=0.01")
