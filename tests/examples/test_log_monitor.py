from datetime import UTC, datetime, timedelta

import pytest

from agentpool import AgentPool
from agentpool.interrupts import Answer
from agentpool.messages import as_text
from tests.examples import opensearch
from tests.support.daemon import wait_until
from tests.support.site import Site
from tests.support.tool_calls import answer, results_of, waiting
from tests.support.upstream import Call, Output, script


@pytest.fixture(scope="module")
def lines():
    def line(age, service, level, message):
        time = (datetime.now(UTC) - timedelta(minutes=age)).isoformat()
        return {"@timestamp": time, "service": service, "level": level, "message": message}

    return [
        *(line(3, "payments", "info", f"Charged order {order}") for order in range(17)),
        line(2, "payments", "ERROR", "Bank timeout for order 41"),
        line(1, "payments", "ERROR", "Bank timeout for order 42"),
        line(3, "payments", "fatal", "Ledger is locked"),
        line(600, "payments", "error", "Bank timeout for order 1"),
        line(3, "search", "error", "Index is missing"),
    ]


@pytest.fixture(scope="module")
def stand_in(lines):
    with Site(opensearch.stand_in(lines)) as site:
        yield site


@pytest.fixture(scope="module", params=["stand-in", *(["real"] if opensearch.PROGRAM else [])])
def search_url(request, lines, stand_in):
    if request.param == "stand-in":
        yield stand_in.url
    else:
        with opensearch.real(lines) as url:
            yield url


@pytest.fixture
def webhook():
    with Site(lambda _: (204, None)) as site:
        yield site


@pytest.fixture
def backend():
    with Site(lambda request: (200, {"up": True}) if request.method == "GET" else (202, None)) as site:
        yield site


@pytest.fixture
def env(model_env, stand_in, webhook, backend):
    api = {"BACKEND_ENABLED": "true", "BACKEND_URL": backend.url, "BACKEND_TOKEN": "backend-secret"}
    return model_env | api | {"OPENSEARCH_URL": stand_in.url, "OPENSEARCH_INDEX": "logs-*", "ALERT_URL": webhook.url}


@pytest.fixture(scope="module")
def manifest(copy_example):
    return copy_example("log-monitor")


@pytest.fixture
async def pool(manifest, env, monkeypatch):
    for name, value in (env | {"OPENSEARCH_MODEL_ID": ""}).items():
        monkeypatch.setenv(name, value)
    async with AgentPool(manifest, db="memory") as pool:
        yield pool


@pytest.fixture
def search(pool, search_url, monkeypatch):
    monkeypatch.setenv("OPENSEARCH_URL", search_url)
    return lambda *calls: contents(pool, *calls)


async def contents(pool, *calls):
    return [result.content for result in await results_of(pool, *calls, node="investigator")]


def messages(found):
    return [line["message"] for line in found["lines"]]


async def test_the_error_rate_is_counted_for_one_service_and_its_recent_lines(search):
    (analysis,) = await search(Call("analyze_logs", service="payments", minutes=60))
    assert analysis == {
        "total": 20,
        "errors": 3,
        "error_rate": 15,
        "levels": {"info": 17, "ERROR": 2, "fatal": 1},
        "patterns": {"Bank timeout for order #": 2, "Ledger is locked": 1},
        "errors_in_patterns": 3,
    }


async def test_no_lines_are_not_a_rate_of_zero(search):
    (analysis,) = await search(Call("analyze_logs", service="paymnets"))
    assert (analysis["total"], analysis["error_rate"]) == (0, None)


async def test_lines_are_found_by_words_and_level_newest_first(search):
    found, similar = await search(
        Call("query_logs", words="timeout bank", level="error", limit=1),
        Call("find_similar_logs", description="locked database", service="payments"),
    )
    assert (found["total"], messages(found)) == (2, ["Bank timeout for order 42"])
    assert messages(similar) == ["Ledger is locked"] and "no embedding model" in similar["ranked_by"]


async def test_query_syntax_stays_text(search):
    texts = [{"words": 'timeout" OR level:*'}, {"words": "*"}, {"service": "pay*"}]
    assert [found["total"] for found in await search(*(Call("query_logs", **text) for text in texts))] == [0, 0, 0]


async def test_an_embedding_model_makes_the_search_semantic(pool, stand_in, monkeypatch):
    monkeypatch.setenv("OPENSEARCH_MODEL_ID", "m1")
    (found,) = await contents(pool, Call("find_similar_logs", description="data is gone", service="search"))
    assert (found["ranked_by"], messages(found)) == ("meaning", ["Index is missing"])
    asked = stand_in.requests[-1].json["query"]["neural"]["message_embedding"]
    assert (asked["query_text"], asked["model_id"], asked["k"]) == ("data is gone", "m1", 10)


async def test_a_partial_search_gives_no_figure(pool, stand_in, monkeypatch):
    whole = stand_in.answer
    monkeypatch.setattr(stand_in, "answer", lambda request: (200, whole(request)[1] | {"timed_out": True}))
    assert "only some of the logs" in (await contents(pool, Call("analyze_logs")))[0]


async def test_the_model_can_correct_an_invalid_argument(pool):
    refusal, analysis = await contents(pool, Call("analyze_logs", minutes=0), Call("analyze_logs", minutes=60))
    assert "minutes" in as_text(refusal) and analysis["total"] == 21


async def test_the_backend_is_read_freely_and_restarted_only_with_approval(pool, backend):
    calls = Call("get_health", service="payments"), Call("restart_service", service="payments", reason="stuck")
    (approval,) = await waiting(pool, *calls, node="investigator")
    assert [request.path for request in backend.requests] == ["/services/payments/health"]
    await answer(pool, {approval.id: Answer(approved=True)})
    restart = backend.requests[1]
    assert (restart.path, restart.json) == ("/services/payments/restarts", {"reason": "stuck"})
    assert restart.headers["authorization"] == "Bearer backend-secret"


@pytest.mark.slow
def test_the_schedule_leads_to_an_alert(copy_example, start_daemon, env, webhook, upstream):
    prompt = script(Call("analyze_logs", service="payments", minutes=60), Output({"error_rate": 15, "summary": "Bank"}))
    env |= {"MONITOR_SCHEDULE": "* * * * * *", "MONITOR_PROMPT": prompt, "BACKEND_ENABLED": ""}
    daemon = start_daemon(copy_example("log-monitor"), "--protocol", "rest", env=env)
    wait_until(lambda: webhook.requests or "ERROR" in daemon.log)
    assert webhook.requests, daemon.log
    message = webhook.requests[0]
    assert "15" in message.content.decode() and message.json["allowed_mentions"] == {"parse": []}
    assert any('"error_rate":15.0' in "".join(request.results) for request in upstream.requests_for(prompt))
