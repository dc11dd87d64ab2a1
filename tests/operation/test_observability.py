"""Metrics, traces and logs, as their official readers see them."""

import json
import logging
import socket
import subprocess
import sys
import uuid

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from agentpool import AgentPool, ManifestError
from agentpool.observability.logs import TextFormatter
from tests.operation.receiver import receiving
from tests.support.daemon import DEADLINE, child_env, wait_until, write_manifest
from tests.support.upstream import Call, HttpError, Say, script

SECRET = "sk-never-to-be-seen"
CALLERS_SPAN = "00f067aa0ba902b7"

MANIFEST = """
    tracing: {endpoint: "${OTLP_URL}", headers: {x-key: for-the-receiver}}
    resilience: {retry: {attempts: 1}, circuit_breaker: {failures: 1, reset_after: 1h}}
    model_variants:
      house: {identifier: "openai:gpt-4o", base_url: "${UPSTREAM_URL}", api_key: "${MODEL_KEY}"}
    agents:
      finder:
        model: house
        system_prompt: A confidential instruction.
        tools: [shop.find_order, leaky.leak, {import_path: shop.refund, requires_confirmation: true}]
      counted: {model: house, tools: [shop.find_order, {import_path: shop.refund, requires_confirmation: true}]}
      writer: {model: {identifier: "openai:writer", base_url: "${UPSTREAM_URL}", api_key: none}}
      down: {model: {identifier: "openai:down", base_url: "${UPSTREAM_URL}", api_key: none}}
      crashing: {type: python, import_path: leaky.crash}
    teams:
      brief: {mode: sequential, members: [finder, writer]}
      panel: {mode: parallel, members: [brief, writer]}
      tallied: {mode: sequential, members: [counted]}
"""
LEAKY = """
    import os

    def leak() -> str:
        raise ValueError("refused " + os.environ["MODEL_KEY"])

    def crash(prompt: str) -> str:
        return leak()
"""


@pytest.fixture(scope="module")
def receiver():
    with receiving() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def daemon(receiver, start_module_daemon):
    env = {"OTLP_URL": receiver.url, "MODEL_KEY": SECRET, "OTEL_BSP_SCHEDULE_DELAY": "50"}
    options = "--protocol", "rest", "--protocol", "openai", "--log-format", "json", "--log-level", "debug"
    return start_module_daemon(MANIFEST, *options, env=env, files={"leaky.py": LEAKY}, allow_traceback=True)


@pytest.fixture
def http(daemon):
    with httpx2.Client(base_url=daemon.url, timeout=DEADLINE) as client:
        yield client


def invoke(http, name, prompt, trace_id=None):
    headers = {"traceparent": f"00-{trace_id}-{CALLERS_SPAN}-01"} if trace_id else {}
    return http.post(f"/api/v1/agents/{name}/invoke", json={"input": prompt}, headers=headers).json()


def scrape(http):
    """A function from a metric's name and labels to its value."""
    families = text_string_to_metric_families(http.get("/metrics").raise_for_status().text)
    values = {(s.name, frozenset(s.labels.items())): s.value for family in families for s in family.samples}
    return lambda name, **labels: values.get((f"agentpool_{name}", frozenset(labels.items())))


def lines_of(daemon, run):
    lines = [json.loads(line) for line in daemon.log.splitlines() if line.startswith("{") and line.endswith("}")]
    return [line for line in lines if line.get("run_id") == run["run_id"]]


def ancestry(spans):
    """The names on the way down to each span. Fails for one that does not lead up to the caller's."""
    by_id = {span.span_id.hex(): span for span in spans}

    def path(span_id):
        return () if span_id == CALLERS_SPAN else (*path(by_id[span_id].parent_span_id.hex()), by_id[span_id].name)

    return {" > ".join(name for name in path(span_id) if not name.startswith("invoke_agent")) for span_id in by_id}


def test_the_official_parser_reads_what_each_agent_did(http):
    run = invoke(http, "tallied", script(Call("find_order", order_id=7), Call("refund", order_id=7), Say("all done")))
    value = scrape(http)
    assert value("open_approvals", agent="counted") == value("unfinished_runs", agent="tallied", status="waiting") == 1
    http.post(f"/api/v1/approvals/{run['approvals'][0]['id']}/reject", json={}).raise_for_status()
    wait_until(lambda: scrape(http)("runs_total", agent="tallied", status="completed") == 1)
    value = scrape(http)
    assert value("open_approvals", agent="counted") is None
    assert value("runs_started_total", agent="tallied") == 1
    assert value("model_requests_total", agent="counted") == 3
    assert [value("tokens_total", agent="counted", kind=kind) for kind in ("input", "output")] == [30, 15]
    assert value("tokens_total", agent="tallied", kind="input") is None
    cost = http.get(f"/api/v1/runs/{run['run_id']}").json()["usage"]["cost"]
    assert value("cost_dollars_total", agent="counted") == pytest.approx(cost) != 0
    assert value("tool_calls_total", agent="counted", tool="find_order", outcome="success") == 1
    assert value("tool_calls_total", agent="counted", tool="refund", outcome="rejected") == 1


def test_the_first_token_is_timed_once_in_a_run(http):
    before = scrape(http)("time_to_first_token_seconds_count", agent="writer") or 0
    invoke(http, "writer", "many words, each in a chunk of its own")
    value = scrape(http)
    assert value("time_to_first_token_seconds_count", agent="writer") == before + 1
    assert value("time_to_first_token_seconds_bucket", agent="writer", le="+Inf") == before + 1


def test_a_failure_shows_in_the_metrics_and_the_trace(http, receiver):
    assert scrape(http)("breaker_state", model="openai:down", state="closed") == 1
    invoke(http, "down", script(HttpError(500)), trace_id := uuid.uuid4().hex)
    span = wait_until(lambda: next((span for span in receiver.trace(trace_id) if span.name == "run down"), None))
    assert span.status.code == span.status.STATUS_CODE_ERROR
    value = scrape(http)
    assert [value("breaker_state", model="openai:down", state=state) for state in ("closed", "open")] == [0, 1]
    assert value("runs_total", agent="down", status="failed") == 1


def test_only_an_admin_reads_the_metrics(http):
    assert http.get("/metrics", headers={"x-forwarded-proto": "https"}).status_code == 403


def test_a_team_run_is_one_connected_trace_through_an_approval(http, receiver):
    trace_id = uuid.uuid4().hex
    steps = [Call("find_order", order_id=7), Call("refund", order_id=7), Say("found")]
    run = invoke(http, "panel", script(**{"gpt-4o": steps}), trace_id)
    http.post(f"/api/v1/approvals/{run['approvals'][0]['id']}/approve", json={}).raise_for_status()
    wait_until(lambda: sum(span.name == "run panel" for span in receiver.trace(trace_id)) == 2)
    assert ancestry(receiver.trace(trace_id)) >= {
        "run panel > member writer > chat writer",
        "run panel > member brief > member finder > chat gpt-4o",
        "run panel > member brief > member finder > execute_tool find_order",
        "run panel > run panel > member brief > member finder > execute_tool refund",
        "run panel > run panel > member brief > member writer > chat writer",
    }
    assert receiver.keys == {"for-the-receiver"}


def test_a_malformed_traceparent_starts_a_new_trace_which_the_log_names(http, daemon, receiver):
    run = invoke(http, "writer", "hi", "nonsense")
    line = wait_until(lambda: lines_of(daemon, run))[-1]
    assert (line["message"], line["session_id"], line["agent"]) == ("Run completed", run["session_id"], "writer")
    roots = wait_until(lambda: [span for span in receiver.trace(line["trace_id"]) if not span.parent_span_id])
    assert [span.name for span in roots] == ["run writer"]


def test_traces_and_logs_hold_no_secret_and_nothing_that_was_said(http, daemon, receiver):
    prompt = "A confidential question. " + script(
        Call("leak"), Call("find_order", order_id=904179041790), Say("{prompt}")
    )
    for name, problem in (("finder", "Tool leak failed"), ("crashing", "crashing raised ValueError")):
        run = invoke(http, name, prompt, trace_id := uuid.uuid4().hex)
        wait_until(lambda: any(span.name == f"run {name}" for span in receiver.trace(trace_id)))  # noqa: B023
        line = next(line for line in lines_of(daemon, run) if line["message"].startswith(problem))
        assert "refused [redacted]" in line["exception"]
    for seen in (daemon.log, b"".join(receiver.bodies).decode("latin-1"), http.get("/metrics").text):
        assert [text for text in (SECRET, "confidential", "904179041790") if text in seen] == []


async def test_content_is_traced_on_request_but_secrets_never(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MODEL_KEY", SECRET)
    caplog.handler.setFormatter(TextFormatter())
    with receiving() as receiver, caplog.at_level(logging.INFO, "agentpool"):
        monkeypatch.setenv("OTLP_URL", receiver.url + "/v1/traces")
        manifest = MANIFEST.replace("tracing: {", "tracing: {include_content: true, ")
        async with AgentPool(write_manifest(tmp_path, manifest, {"leaky.py": LEAKY}), db="memory") as pool:
            reply = await pool["finder"].run(f"My key is {SECRET}.")
    exported = b"".join(receiver.bodies).decode("latin-1")
    assert "My key is [redacted]." in exported
    assert SECRET not in exported
    assert f"INFO Run completed run_id={reply.run_id} session_id={reply.session_id} agent=finder" in caplog.text


async def test_a_receiver_that_is_down_fails_no_run(caplog, monkeypatch):
    monkeypatch.setattr("agentpool.observability.tracing.EXPORT_TIMEOUT", 0.2)
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        tracing = {"endpoint": f"http://127.0.0.1:{refusing.getsockname()[1]}"}
        async with AgentPool({"agents": {"a": {"model": "scripted"}}, "tracing": tracing}, db="memory") as pool:
            assert "You said: hi" in (await pool["a"].run("hi")).content
    assert any(record.name.startswith("opentelemetry") for record in caplog.records)


def test_tracing_without_its_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "agentpool.observability.tracing", None)
    with pytest.raises(ManifestError, match=r"needs the 'tracing' extra; run: .*install .*opentelemetry-sdk"):
        AgentPool({"agents": {"a": {"model": "scripted"}}, "tracing": {"endpoint": "http://127.0.0.1:1"}}, db="memory")


@pytest.mark.soak
def test_no_exporter_is_imported_until_it_is_used():
    program = """if True:
        import sys, agentpool, agentpool_server
        pool = agentpool.AgentPool({"agents": {"a": {"model": "scripted"}}}, db="memory")
        agentpool_server.create_app(pool, protocols=["rest"])
        print([name for name in sys.modules if name.startswith(("prometheus_client", "opentelemetry.sdk"))])
    """
    done = subprocess.run([sys.executable, "-c", program], env=child_env(), capture_output=True, timeout=DEADLINE)
    assert done.stdout.strip() == b"[]", done.stderr
