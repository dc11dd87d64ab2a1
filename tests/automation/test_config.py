import re

import pytest
import yaml

from agentpool import AgentPool
from agentpool.errors import ManifestError
from agentpool.manifest import parse_manifest
from agentpool.manifest.checks import metric_error
from agentpool.manifest.triggers import cron_label
from tests.automation.pools import ERRORS, alert
from tests.test_docs import ROOT, blocks

URL = "http://127.0.0.1:9/secret-path"
TIME = {"schedule": "0 * * * *", "prompt": "Check."}


@pytest.mark.parametrize(
    ("agent", "said"),
    [
        ({"triggers": [{**TIME, "schedule": "61 * * * *"}]}, r"schedule: is not a cron schedule \(bad minute\)"),
        ({"triggers": [{**TIME, "schedule": "hourly"}]}, "schedule: is not a cron schedule"),
        ({"triggers": [{**TIME, "schedule": "0 0 31 2 *"}]}, "schedule: is not a cron schedule"),
        ({"triggers": [{**TIME, "timezone": "Europe/Olso"}]}, "timezone: .* did you mean 'Europe/Oslo'"),
        ({"triggers": [{**TIME, "timezone": "Europe"}]}, "timezone: 'Europe' is not a time zone"),
        ({"triggers": [TIME, TIME]}, "triggers: two are called 'time'"),
        ({"triggers": [{"type": "webhook"}]}, "'secret' is missing"),
        ({"triggers": [{"type": "email"}]}, "'email' is not supported"),
        ({"alerts": [alert(URL, metric="error_rat")]}, "metric: .* did you mean 'error_rate'"),
        ({"alerts": [alert(URL, metric="note")]}, "metric: the field 'note' is not a number"),
        ({"alerts": [alert(URL)], "output_type": None}, "metric: .* give the agent an output_type"),
        ({"alerts": [alert(URL, operator=">")]}, "operator: must be"),
        ({"alerts": [alert("discord")]}, "webhook: must be a URL"),
    ],
)
def test_a_mistake_is_refused_and_its_field_named(tmp_path, agent, said):
    with pytest.raises(ManifestError) as refused:
        parse_manifest({"agents": {"a": {"model": "scripted", "output_type": ERRORS, **agent}}}, tmp_path)
    (problem,) = refused.value.problems
    assert re.search(said, problem.message), problem.message


def test_a_metric_of_an_imported_type_is_checked_when_the_pool_is_built():
    imported = {"response_schema": {"import_path": "agentpool.messages.Usage"}}
    with pytest.raises(ManifestError, match="has no field 'error_rate'"):
        AgentPool(
            {"agents": {"a": {"model": "scripted", "output_type": imported, "alerts": [alert(URL)]}}}, db="memory"
        )


def test_a_metric_may_lead_into_nested_and_open_objects():
    totals = {"type": "object", "properties": {"errors": {"type": "integer"}}}
    fields = {"totals": {"anyOf": [{"$ref": "#/$defs/Totals"}, {"type": "null"}]}, "more": {"type": "object"}}
    schema = {"type": "object", "properties": fields, "$defs": {"Totals": totals}}
    assert [metric_error(metric, schema) for metric in ("totals.errors", "more.any.thing")] == [None, None]
    assert "no field 'x'" in metric_error("totals.errors.x", schema)


def test_a_schedule_has_a_label():
    assert cron_label("30 8 * * 1-5") == "At 08:30 on Monday through Friday"


def test_webhook_urls_and_secrets_are_secrets(tmp_path):
    agent = {"output_type": ERRORS, "alerts": [alert(URL)], "triggers": [{"type": "webhook", "secret": "open sesame"}]}
    assert {URL, "open sesame"} <= parse_manifest({"agents": {"a": {"model": "scripted", **agent}}}, tmp_path).secrets


def test_the_manuals_examples_are_valid(tmp_path, monkeypatch):
    for name in ("ALERT_URL", "SLACK_URL", "HOOK_SECRET"):
        monkeypatch.setenv(name, URL)
    examples = blocks(ROOT / "docs/guides/automation.md", "yaml")
    assert examples
    for example in examples:
        assert all(agent.triggers for agent in parse_manifest(yaml.safe_load(example), tmp_path).agents.values())
