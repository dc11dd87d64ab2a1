"""Each error in a manifest is reported once, with its line and column."""

import pytest

STEPS = "steps: [{id: one, agent: a}, {id: two, agent: a}]"


def agent(keys):
    return f"  b: {{model: scripted, {keys}}}"


def field(spec):
    return f"responses: {{R: {{response_schema: {{fields: {{x: {spec}}}}}}}}}"


def graph(*edges):
    return f"graph: {{{STEPS}, edges: [{', '.join(f'{{from: {a}, to: {b}}}' for a, b in edges)}]}}"


def connection(condition):
    return agent(f"connections: [{{name: a, filter_condition: {condition}}}]")


@pytest.mark.parametrize(
    ("line", "at", "words"),
    [
        ("  b: {modle: scripted}", "modle", "did you mean 'model'?"),
        ("  b: {}", "b", "'model' is missing"),
        ("  b: hello", "hello", "must be a map"),
        ("  b: {model: gpt-5}", "gpt-5", "neither provider:model nor a model variant"),
        ("  b: {model: [x]}", "model", "must be a map"),
        ("  b: {model: {type: test}}", "test", "'test' is not supported"),
        ("  b: {model: {type: opnai}}", "opnai", "unknown type"),
        ("  b: {model: {identifier: 'a:b', temperature: hot}}", "hot", "temperature: must be a number"),
        ("  b: {model: {identifier: 'a:b', thinking: lots}}", "lots", "must be true, false"),
        ("  b: {model: {identifier: 'a:b', base_url: localhost}}", "localhost", "must be a URL"),
        ("  b: {model: {rules: [{match: '('}]}}", "'('", "not a regular expression"),
        ("  b: {type: claude_code}", "claude_code", "'claude_code' is not supported"),
        ("  b: {type: acp}", "b", "needs a 'command', a 'provider' or a 'url'"),
        ("  b: {type: acp, provider: gose}", "gose", "did you mean 'goose'?"),
        ("  b: {type: acp, url: 'ws://127.0.0.1:1', command: x}", "b", "'url' starts no program"),
        ("  b: {type: a2a, url: nowhere}", "nowhere", "must be a URL"),
        ("  b: {type: agui}", "b", "'endpoint' is missing"),
        ("  b: {type: python, import_path: a.b, system_prompt: x}", "system_prompt", "has its own"),
        ("  b: {type: python, import_path: a.b, retries: 1}", "retries", "unknown key"),
        ("  b c: {model: scripted}", "b c", "cannot name an agent"),
        ("  a: {model: scripted}", "a", "already set on line 2"),
        (agent("retries: true"), "true", "whole number"),
        (agent("retries: -1"), "-1", "greater than or equal to 0"),
        (agent("end_strategy: erly"), "erly", "did you mean 'early'?"),
        (agent("knowledge: {paths: [a]}"), "knowledge", "'knowledge' is not supported"),
        (agent("tools: [refund]"), "refund", "not an import path"),
        (agent("tools: [{type: vfs}]"), "vfs", "not supported"),
        (agent("tools: [{import_path: a.b, permission_level: basik}]"), "basik", "did you mean 'basic'"),
        (agent("tools: [{type: subagent, agents: [zed]}]"), "zed", "no agent, team or graph is named 'zed'"),
        (agent("workers: [zed]"), "zed", "choose from a, b"),
        (agent("connections: [{type: node, name: zed}]"), "zed", "named 'zed'"),
        (agent("output_type: Nope"), "Nope", "no response is named"),
        (agent("system_prompt: [{type: file, path: gone.md}]"), "gone.md", "there is no file"),
        (agent("system_prompt: [{type: library, reference: tone}]"), "tone", "no prompt is named"),
        (agent("system_prompt: [{type: function, function: x}]"), "x}", "not an import path"),
        (agent("mcp_servers: [{command: x, idempotent: 7}]"), "7", "true, false or a list"),
        (agent("description: [x]"), "description", "must be text"),
        (connection("'output.ok &&'"), "'output", "not a CEL expression"),
        (connection("'" + "a." * 20000 + "a'"), "'a.", "2000 characters"),
        (connection("'" + "(" * 1999 + "'"), "'(", "not a CEL expression"),
        (connection("{type: jinja2, template: '{{ x | nope }}'}"), "'{{", "No filter named 'nope'"),
        (connection("{type: and, conditions: [{type: cost}]}"), "{type: cost", "'max_cost' is missing"),
        ("default_agent: aa", "aa", "named 'aa'"),
        ("storag: {}", "storag", "did you mean 'storage'?"),
        ("storage: {providers: [{type: file}]}", "file", "not supported"),
        ("server: {auth: {api_keys: [x]}}", "x]", "must be a map"),
        ("server: {drain_timeout: soon}", "soon", "500ms, 30s"),
        ("server: {max_body_size: big}", "big", "32MiB"),
        ("model_variants: {m: {type: fallback, models: [n]}, n: m}", "m}", "m -> n -> m"),
        (field("strr"), "strr", "did you mean 'str'?"),
        (field("'exit(1)'"), "'exit", "is not a type"),
        (field("{type: str, ge: 1}"), "x: ", "'ge' does not apply to str"),
        (field("{type: int, default: many}"), "x: ", "default does not fit"),
        ("teams: {a: {mode: parallel, members: [a]}}", "a: {mode", "already names an agent"),
        ("teams: {t: {mode: parallel, members: [zed]}}", "zed", "named 'zed'"),
        ("teams: {t: {mode: parallel, members: []}}", "members", "must not be empty"),
        ("teams: {t: {mode: parallel, members: [a, t]}}", "t]", "'t' contains itself"),
        ("graph: {name: g, steps: [{id: s, agent: g}]}", "g}]", "'g' contains itself"),
        ("graph: {steps: [{id: s}]}", "{id", "either 'agent' or 'function'"),
        ("graph: {steps: [{id: end, agent: a}]}", "end", "reserved"),
        ("graph: {steps: [{id: s, agent: a, prompt_template: '{% if'}]}", "'{%", "not a Jinja2 template"),
        (f"graph: {{output: tow, {STEPS}}}", "tow", "no step is named 'tow'"),
        (graph(("start", "one"), ("one", "end")), "two", "cannot be reached"),
        (graph(("start", "one"), ("[one, two]", "two"), ("one", "end")), "two", "cannot be reached"),
        (graph(("start", "[one, two]"), ("one", "end")), "two", "cannot reach end"),
        (graph(("start", "onee"), ("one", "end")), "onee", "did you mean 'one'?"),
    ],
    ids=lambda value: value[:40],
)
def test_one_error_is_reported_once_at_its_position(problems, line, at, words):
    [problem] = problems(f"agents:\n  a: {{model: scripted}}\n{line}\n")
    assert words in problem.message
    assert (problem.line, problem.column, problem.severity) == (3, line.index(at) + 1, "error")


def test_all_mistakes_are_reported_at_once_and_each_only_once(problems):
    found = problems("""
        model_variants:
          house: {identifier: "a:b", seed: x}
        agents:
          a: {model: house, workers: [zed]}
          b: {model: house, tols: []}
        teams:
          t: {mode: both, members: [t]}
    """)
    assert [problem.line for problem in found] == [2, 4, 5, 7, 7]


def test_a_manifest_needs_a_node(problems):
    assert ["no agents" in problem.message for problem in problems("name: idle")] == [True]
    assert ["did you mean" in problem.message for problem in problems("agnets: {a: {model: scripted}}")] == [True]


def test_a_cosmetic_key_that_is_not_supported_is_a_warning(load):
    manifest = load("observability: {enabled: true}\nagents: {a: {model: scripted, hooks: []}}")
    assert [(warning.line, warning.severity) for warning in manifest.warnings] == [(1, "warning"), (2, "warning")]


def test_no_message_shows_a_secret(problems, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "sk-very-secret")
    found = problems("agents: {a: {model: '${SHOP_API_KEY}', retries: '${SHOP_API_KEY}'}}")
    found += problems("agents:\n  a:\n    model: {api_key: sk-very-secret, ]}")
    found += problems("agents: {a: {model: {identifier: 'a:b', api_key:sk-another-very-secret}}}")
    assert len(found) == 4
    assert not any("very-secret" in str(problem) for problem in found)
