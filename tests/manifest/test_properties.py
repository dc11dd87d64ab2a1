"""Whatever a manifest holds, it gives a pool or located errors."""

import copy
import random
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from agentpool import AgentPool
from agentpool.errors import ManifestError
from agentpool.manifest import Manifest, load_manifest, parse_manifest

EVERYTHING = Path(__file__).with_name("everything.yml").read_text(encoding="utf-8")
SCHEMA = Manifest.model_json_schema()
MODELS = [SCHEMA, *SCHEMA["$defs"].values()]
KEYS = sorted({key for model in MODELS for key in model["properties"]} | {"INHERIT", "inherits", "graph", "toolsets"})
TYPES = sorted({model["properties"].get("type", {}).get("const", "string") for model in MODELS})
SYNTAX = [
    *"\n\t\r\0\ufeff\x85[]{},'\"#|>?%\\",
    ": ",
    "- ",
    "  ",
    "&a ",
    "*a",
    "<<: ",
    "---",
    "!ENV ",
    "!include ",
    "${",
]
ODD = ["", " ", "\0", "${", "${SHOP_UNSET}", "x" * 300, "日本語", "a:b", "gone.f", "end", "{{", "(", "~gone", "9" * 400]

# Names no program and no address, so that any mutation of it is safe to start.
RUNNABLE = """
model_variants: {house: {rules: [{match: "(?P<n>x)", call: {tool: dumps}, reply: "{n}"}]}, safe: {models: [house]}}
prompts: {system_prompts: {tone: Be kind.}}
commands: {hi: {content: Say hi., agent: desk}}
responses: {Verdict: {response_schema: {fields: {ok: bool, n: {type: int, ge: 1, default: 2}}}, description: D}}
agents:
  desk:
    model: house
    system_prompt: [Hi, {reference: tone}, {path: tone.md, variables: {name: Ann}}]
    prompt_versions: {versions: {short: {system_prompt: Yo, model: safe}}, split: {base: 1, short: 1}}
    tools: [{import_path: textwrap.dedent, name: tidy}, {type: subagent, agents: [judge]}, {type: plan}]
    workers: [pair]
    memory: {type: token_limit, max_tokens: 100}
    capabilities: [{type: Thinking, args: {effort: high}}]
    connections: [{name: judge, filter_condition: {type: word_match, words: [x]}}]
  judge: {model: safe, output_type: Verdict, usage_limits: {cost_limit: 1}}
  heir: {inherits: judge, retries: 2}
teams: {pair: {mode: parallel, members: [judge, {name: heir, prompt_template: "{{ prompt }}"}]}}
graph:
  steps: [{id: a, agent: pair}, {id: b, function: textwrap.dedent}]
  edges: [{from: start, to: a}, {from: a, to: b, condition: output.ok}, {from: b, to: end}]
"""

scalars = st.sampled_from([None, True, False, 0, -1, 2**70, 1e308, 0.5, *ODD])
values = st.recursive(
    scalars | st.sampled_from(TYPES) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=6,
)


def examples_limit(examples):
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manifests")
    (folder / "tone.md").write_text("Hello {{ name }}")
    return folder / "agents.yml"


def slots(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


@st.composite
def mutated(draw, manifest, values, keys):
    """The manifest with a value or two replaced, copied from elsewhere, removed or added."""
    data = copy.deepcopy(manifest)
    for _ in range(draw(st.integers(1, 2))):
        places = list(slots(data))
        (holder, key), (other, other_key) = (places[draw(st.integers(0, len(places) - 1))] for _ in range(2))
        value = draw(values) if draw(st.booleans()) else copy.deepcopy(other[other_key])
        match draw(st.sampled_from(["replace", "remove", "add"])):
            case "remove":
                del holder[key]
            case "add" if keys and isinstance(holder, dict):
                holder[draw(st.sampled_from(keys))] = value
            case _:
                holder[key] = value
    return yaml.dump(data, Dumper=yaml.CSafeDumper, sort_keys=False)


@st.composite
def mistyped(draw):
    start = draw(st.integers(0, len(EVERYTHING)))
    return EVERYTHING[:start] + draw(st.sampled_from(SYNTAX)) + EVERYTHING[start + draw(st.integers(0, 20)) :]


def assert_located(error, path):
    assert any(problem.severity == "error" for problem in error.problems)
    lines = len(path.read_bytes().decode(errors="replace").splitlines())
    for problem in error.problems:
        assert (problem.file, "\n" in problem.message) == (str(path), False)
        assert 1 <= problem.line <= lines + 1


def assert_loads_or_is_located(path, content, allow_unset):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    try:
        manifest = load_manifest(path, allow_unset=allow_unset)
    except ManifestError as error:
        assert_located(error, path)
    else:
        assert manifest.agents or manifest.teams or manifest.graphs


@pytest.mark.slow
@examples_limit(150)
@given(st.binary() | st.text() | st.lists(st.sampled_from([*SYNTAX, "agents", "model"])).map("".join), st.booleans())
def test_any_text_loads_or_is_located(path, content, allow_unset):
    assert_loads_or_is_located(path, content, allow_unset)


@pytest.mark.soak
@examples_limit(60)
@given(mistyped() | mutated(yaml.safe_load(EVERYTHING), values, KEYS), st.booleans())
def test_any_change_to_a_manifest_loads_or_is_located(path, content, allow_unset):
    assert_loads_or_is_located(path, content, allow_unset)


@pytest.mark.soak
def test_any_value_anywhere_gives_a_manifest_or_a_manifest_error(tmp_path):
    original = yaml.safe_load(EVERYTHING)
    junk = [None, True, -1, 1e308, "", "\0", "${", "end", "house", [], [[]], [None], {}, {"type": []}, {"type": "x"}]
    rng = random.Random(0)
    refused = 0
    for position in range(len(list(slots(original)))):
        data = copy.deepcopy(original)
        parent, key = list(slots(data))[position]
        parent[key] = rng.choice(junk)
        try:
            parse_manifest(data, tmp_path)
        except ManifestError as error:
            assert any(problem.severity == "error" for problem in error.problems)
            assert not any("\n" in problem.message for problem in error.problems)
            refused += 1
    assert refused > 100


async def node_names(path, content):
    path.write_text(content, encoding="utf-8")
    async with AgentPool(path, db="memory") as pool:
        return list(pool)


async def test_the_unchanged_manifest_gives_a_pool(path):
    assert sorted(await node_names(path, RUNNABLE)) == ["desk", "graph", "heir", "judge", "pair"]


@pytest.mark.soak
@examples_limit(30)
@given(mutated(yaml.safe_load(RUNNABLE), scalars, ()))
async def test_any_change_to_a_manifest_gives_a_pool_or_is_located(path, content):
    try:
        assert await node_names(path, content)
    except ManifestError as error:
        assert_located(error, path)
