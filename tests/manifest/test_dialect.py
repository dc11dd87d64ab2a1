"""Shorthands load to the normalised models, and the JSON Schema accepts them."""

import json
import re
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import jsonschema
import pytest
import yaml
from pydantic import ValidationError

from agentpool.errors import ManifestError
from agentpool.manifest import load_manifest, manifest_schema, parse_manifest, response_model

EVERYTHING = Path(__file__).with_name("everything.yml")


@pytest.fixture(scope="module")
def shop():
    return load_manifest(EVERYTHING)


def line_of(text):
    return next(number for number, line in enumerate(EVERYTHING.read_text().splitlines(), 1) if text in line)


def test_names_of_models_are_replaced_by_the_models(shop):
    house, claude, scripted = shop.agents["critic"].model.models
    assert house == shop.agents["desk"].model
    assert (house.temperature, house.timeout) == (0, 120)
    assert claude.identifier == "anthropic:claude-sonnet-4-5"
    assert (scripted.type, scripted.rules) == ("scripted", ())
    assert shop.agents["writer"].model.identifier == "google:gemini-2.5-pro"
    assert shop.agents["parrot"].model.rules[0].call[0].arguments == {"id": "{id}"}


def test_prompts_tools_and_workers_have_one_form(shop):
    desk = shop.agents["desk"]
    assert [prompt.type for prompt in desk.system_prompt] == ["static", "library", "function"]
    *functions, subagent = desk.tools
    assert [(tool.import_path, tool.idempotent, tool.requires_confirmation) for tool in functions] == [
        ("shop.find_order", False, False),
        ("shop:stock", True, False),
        ("shop.refund", False, True),
        ("shop.void", False, True),
    ]
    assert subagent.agents == ("critic", "pair")
    assert [worker.name for worker in desk.workers] == ["critic", "pair"]
    assert (desk.usage_limits.request_limit, desk.usage_limits.cost_limit) == (None, Decimal("0.5"))


def test_an_agent_gets_the_shared_mcp_servers_and_its_own(shop):
    orders, legacy, crm, local = shop.mcp_servers_of("desk").values()
    assert (orders.command, orders.args) == ("python", ("order server.py", "--fast"))
    assert (legacy.type, crm.type, crm.requires_confirmation) == ("sse", "streamable-http", ("drop",))
    assert local.args == ("--port", "8080")
    assert list(shop.mcp_servers_of("critic")) == [("mcp_servers", 0), ("mcp_servers", 1)]


def test_graphs_are_named_and_have_edges(shop):
    assert {name: graph.name for name, graph in shop.graphs.items()} == {"line": "line", "polish": "polish"}
    assert [(*edge.from_, *edge.to) for edge in shop.graphs["line"].edges] == [
        ("start", "one"),
        ("one", "two"),
        ("two", "end"),
    ]
    assert shop.graphs["polish"].edges[2].condition.expression == "!output.ok"


def test_settings_are_in_seconds_and_bytes(shop):
    assert (shop.approvals.expire_after, shop.server.drain_timeout, shop.server.max_body_size) == (7200, 0.5, 2**20)
    assert (shop.storage.url, shop.delegation.max_depth) == ("sqlite:///chat.db", 3)
    assert (shop.path, shop.folder, shop.warnings) == (EVERYTHING, EVERYTHING.parent, ())


def test_secrets_are_collected_and_kept_out_of_text(shop):
    assert {"house-key-123", "crm-token-456", "env-token-789"} <= shop.secrets
    assert "verbose-mode" not in shop.secrets
    assert not any(secret in repr(shop) for secret in shop.secrets)
    assert shop.problem((), "house-key-123 was refused").message == "[redacted] was refused"


@pytest.mark.parametrize(
    ("loc", "text"),
    [
        (("agents", "desk", "tools", 0, "import_path"), "- shop.find_order"),
        (("agents", "desk", "tools", 3, "import_path"), "shop.void"),
        (("agents", "desk", "tools", 4), "toolsets:"),
        (("agents", "critic", "model", "models", 0, "api_key"), "house-key-123"),
        (("agents", "writer", "model", "api_key"), "type: gemini"),
        (("graphs", "polish", "edges", 1, "from_"), "from: draft"),
        (("storage", "url"), "chat.db"),
    ],
)
def test_a_later_problem_points_at_what_the_user_wrote(shop, loc, text):
    problem = shop.problem(loc, "wrong")
    assert (problem.file, problem.line) == (str(EVERYTHING), line_of(text))


def test_an_inline_response_becomes_a_model_that_enforces_it(shop):
    verdict = response_model(shop.agents["critic"].output_type, shop.folder)
    assert verdict.__name__ == "Verdict"
    assert verdict(ok=True, score=2).model_dump() == {"ok": True, "score": 2, "mood": None, "notes": []}
    with pytest.raises(ValidationError) as raised:
        verdict(score=6, mood="odd", notes=[1])
    assert [error["loc"][0] for error in raised.value.errors()] == ["ok", "score", "mood", "notes"]


def test_a_response_may_use_any_field_name_and_nested_types(tmp_path):
    fields = {
        "json": "dict[str,int]",
        "_id": {"type": "str | None", "pattern": "^(?!x)"},
        "model_name": {"type": "list[str]", "values": ["a"], "max_length": 1},
    }
    agent = {"model": "scripted", "output_type": {"response_schema": {"fields": fields}}}
    model = response_model(parse_manifest({"agents": {"a": agent}}, tmp_path).agents["a"].output_type, tmp_path)
    answer = {"json": {"a": 1}, "_id": None, "model_name": ["a"]}
    assert model.model_validate(answer).model_dump() == answer
    with pytest.raises(ValidationError, match="3 validation errors"):
        model.model_validate({"json": {"a": "b"}, "_id": "x", "model_name": ["b"]})


def test_a_dict_loads_as_its_file_does(shop):
    parsed = parse_manifest(yaml.safe_load(EVERYTHING.read_text()), EVERYTHING.parent)
    assert parsed.model_dump() == shop.model_dump()
    assert parsed.path is None


def test_a_mistake_in_a_dict_is_located_by_its_keys(tmp_path):
    with pytest.raises(ManifestError, match=r"<agents\.a\.retries>.*whole number"):
        parse_manifest({"agents": {"a": {"model": "scripted", "retries": "x"}}}, tmp_path)


def test_the_schema_accepts_the_shorthands_and_refuses_a_misspelling():
    schema = json.loads(json.dumps(manifest_schema()))
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    validator.validate(yaml.safe_load(EVERYTHING.read_text()))
    assert not validator.is_valid({"agents": {"a": {"model": "scripted", "tols": []}}})
    assert not validator.is_valid({"agents": {"a": {"model": "scripted", "retries": "many"}}})


def test_every_key_in_the_schema_is_described():
    schema = manifest_schema()
    models = [schema, *(model.get("anyOf", [model])[0] for model in schema["$defs"].values())]
    assert [key for model in models for key, value in model["properties"].items() if "description" not in value] == []


def test_a_plain_manifest_imports_no_heavy_library(tmp_path):
    script = (
        "import sys; from agentpool.manifest import parse_manifest;"
        "parse_manifest({'agents': {'a': {'model': 'openai:gpt-5', 'tools': ['shop.find']}}}, '.');"
        "print(*{'cel', 'jinja2', 'pydantic_ai', 'shop'} & set(sys.modules))"
    )
    (tmp_path / "shop.py").write_text("")
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.split() == []


def test_the_examples_in_the_reference_load(load):
    page = (Path(__file__).parents[2] / "docs/guides/manifest.md").read_text()
    examples = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    assert examples
    assert all(load(example).warnings == () for example in examples)
