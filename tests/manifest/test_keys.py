"""Every key of the dialect works, or is named as unsupported at its line."""

import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import UsageLimits

from agentpool.errors import ManifestError
from agentpool.manifest import Manifest, load_manifest
from agentpool.nodes.hooks import Topic

SOURCE = Path(__file__).parents[2] / "src"
URL = "'http://127.0.0.1:9/x'"
PRELUDE = """\
prompts: {system_prompts: {tone: {content: Be kind., category: style}}}
model_variants: {house: "openai:gpt-5"}
responses: {Verdict: {response_schema: {type: inline, fields: {ok: {type: bool}}}}}
agents:
  a: {model: scripted}
"""

# Where a line of the table goes. Each form puts it on a line of its own.
AGENT = "  b: {model: scripted, %s}"
LINK = AGENT % "connections: [{type: node, name: a, %s}]"
FORMS = {
    "top": "%s",
    "agent": AGENT,
    "bare": "  b: {%s}",
    "acp": "  b: {type: acp, provider: custom, command: helper, %s}",
    "agui": f"  b: {{type: agui, endpoint: {URL}, %s}}",
    "prompt": AGENT % "system_prompt: [{%s}]",
    "worker": AGENT % "workers: [{name: a, %s}]",
    "model": "  b: {model: {%s}}",
    "setting": "  b: {model: {identifier: 'openai:gpt-5', %s}}",
    "function": AGENT % "tools: [{import_path: gone.f, %s}]",
    "tool": AGENT % "tools: [{%s}]",
    "toolset": AGENT % "toolsets: [{%s}]",
    "stdio": "mcp_servers: [{type: stdio, command: helper, %s}]",
    "http": f"mcp_servers: [{{url: {URL}, %s}}]",
    "team": "teams: {t: {mode: parallel, members: [a], %s}}",
    "target": AGENT % "connections: [{%s}]",
    "connection": LINK,
    "condition": LINK % "filter_condition: {%s}",
    "graph": "graph: {steps: [{id: s, agent: a}], %s}",
    "step": "graph: {steps: [{id: s, agent: a, %s}]}",
    "edge": "graph: {steps: [{id: s, agent: a}], edges: [{from: start, to: s, %s}, {from: s, to: end}]}",
    "response": AGENT % "output_type: {response_schema: {type: import, import_path: gone.T}, %s}",
    "field": AGENT % "output_type: {response_schema: {type: inline, description: D, fields: {x: {%s}}}}",
    "trigger": AGENT % "triggers: [{%s}]",
    "file": AGENT % "triggers: [{type: file, paths: [.], %s}]",
    "time": AGENT % "triggers: [{type: time, schedule: '0 9 * * *', prompt: Go, %s}]",
    "webhook": AGENT % "triggers: [{type: webhook, secret: abc, %s}]",
    "storage": "storage: {%s}",
    "provider": "storage: {providers: [{%s}]}",
}

WORKS = {
    "top": f"""name: shop; default_agent: a; mcp_servers: [python server.py]; mcp_servers: [{URL}]; INHERIT: base.yml;
        INHERIT: [base.yml]; commands: {{hi: Say hi.}}; name: !ENV [SHOP_UNSET, shop]; name: !include name.yml;
        teams: {{t: {{mode: sequential, members: [{{name: a, prompt_template: '{{{{ prompt }}}}'}}]}}}}""",
    "agent": """display_name: B; description: D; mcp_servers: [python server.py]; requires_tool_confirmation: always;
        requires_tool_confirmation: never; system_prompt: Hi; system_prompts: [Hi]; tools: [__main__.f]; retries: 3;
        output_type: Verdict; output_retries: 2; end_strategy: exhaustive; usage_limits: {request_limit: 3};
        event_handlers: [simple]; event_handlers: [{type: builtin, handler: detailed}];
        workers: [a]; capabilities: [{type: Thinking, args: {effort: high}}]""",
    "bare": """type: native, model: house; inherits: a; type: acp, provider: claude; type: acp, provider: codex;
        type: acp, provider: gemini; type: acp, provider: goose; type: acp, provider: opencode""",
    "acp": """args: [x]; cwd: .; env: {A: b}; env_vars: {A: b}; allow_file_operations: false; allow_terminal: true;
        auto_approve: true; mcp_servers: [python server.py]; connections: [a]""",
    "agui": "headers: {A: b}; timeout: 5",
    "prompt": """type: static, content: Hi; type: file, path: name.yml, variables: {a: 1};
        type: library, reference: tone; type: function, function: gone.f, arguments: {a: 1}""",
    "worker": "pass_message_history: true; type: agent, pass_message_history: true",
    "model": """type: string, identifier: 'openai:gpt-5'; identifier: 'openai:gpt-5'; type: openai, identifier: gpt-5;
        type: anthropic, identifier: claude; type: gemini, identifier: flash; type: fallback, models: [house]""",
    "setting": f"""temperature: 0; max_tokens: 9; top_p: 0.5; timeout: 9; seed: 1; parallel_tool_calls: false;
        presence_penalty: 1; frequency_penalty: 1; logit_bias: {{7: 1}}; stop_sequences: [x]; extra_headers: {{A: b}};
        extra_body: {{a: b}}; base_url: {URL}; api_key: k; reasoning_effort: low; api_type: chat;
        cache_instructions: true; cache_tool_definitions: 1h; cache_messages: false""",
    "function": "type: import, name: g; description: D; enabled: false; requires_confirmation: true",
    "tool": """type: import_tools, tools: [{import_path: gone.f, name: g}]; type: bash; type: read; type: grep;
        type: list_directory; type: question""",
    "toolset": f"""type: file_access; type: skills; type: subagent; type: process_management; type: execution;
        type: plan; type: search; type: code; type: agent_cli; type: agent_management; type: openapi, spec: {URL}""",
    "stdio": "args: [x]; env: {A: b}; name: n; enabled: false; timeout: 5; enabled_tools: [x]; disabled_tools: [x]",
    "http": "type: sse; type: streamable-http, headers: {A: b}",
    "team": "shared_prompt: Hi; member_timeout: 5; display_name: T; description: D; connections: [a]",
    "connection": """connection_type: context; connection_type: forward; transform: gone.f;
        stop_condition: {type: cost_limit, max_cost: 1}""",
    "condition": """type: word_match, words: [x], mode: all, case_sensitive: true; type: cost, max_cost: 1;
        type: message_count, max_messages: 2, count_mode: per_agent; type: time, duration: 5;
        type: token_threshold, max_tokens: 9, count_type: prompt; type: jinja2, template: '{{ ctx }}';
        type: callable, predicate: gone.f; type: and, conditions: [{type: time, duration: 5}];
        type: or, conditions: [{type: time, duration: 5}]""",
    "graph": "name: brief",
    "step": "label: L; prompt_template: Hi; member_timeout: 5",
    "edge": "condition: {type: match, field: ok, value: true}; transform: gone.f; map: true; label: L",
    "response": "description: D; result_tool_name: answer; output_retries: 2",
    "field": """type: 'list[str]', description: D; type: int, default: 1; type: float, optional: true;
        type: str, values: [a]; type: int, ge: 1, le: 2, gt: 0, lt: 3; type: str, constraints: {enum: [a]};
        type: str, min_length: 1, max_length: 2, pattern: a; type: int, constraints: {ge: 1}""",
    "file": """name: n; enabled: false; template: Hi; extensions: [.md]; ignore_paths: [x]; recursive: false;
        debounce: 5""",
    "time": "timezone: Europe/Oslo; skip_missed: true",
    "webhook": "name: n",
    "provider": "type: sql, url: 'sqlite:///chat.db'; type: memory",
}

REFUSED = {
    "top": """file_agents: {c: c.md}; jobs: {j: x}; resources: [x]; compaction: x; conversion: x;
        pool_server: {enabled: true}; team_mode: {enabled: true}""",
    "agent": "hooks: {pre_run: [x]}; environment: docker; knowledge: {paths: [x]}; session: s; tool_mode: codemode",
    "bare": "type: claude_code; type: codex; provider: registry, type: acp, registry_id: x",
    "acp": "registry_id: x; extra_args: [x]; hooks: x; environment: x; requires_tool_confirmation: always",
    "agui": "startup_command: x; tools: [gone.f]; mcp_servers: [x]",
    "prompt": "type: package, package: p, resource: r",
    "worker": "reset_history_on_run: false",
    "model": "type: test, custom_output_text: x; type: function, function: a.f; type: import, model: a.M; type: input",
    "setting": "thinking_budget: 1024",
    "tool": "type: delete_path; type: download_file; type: execute_code",
    "toolset": """type: custom; type: vfs; type: workers; type: notifications; type: code_mode; type: mcp_discovery;
        engine: x, type: search; languages: [x], type: code; spawn: true, type: agent_cli""",
    "team": "mcp_servers: [x]",
    "target": "type: file, path: out.txt; type: callable, callable: gone.f",
    "connection": """wait_for_completion: false; delay: 1; queued: true; queue_strategy: latest;
        exit_condition: {type: cost, max_cost: 1}""",
    "graph": "joins: [{id: j}]",
    "step": "shared_prompt: Hi; mcp_servers: [x]; member_retry_attempts: 2; member_retry_delay: 1",
    "edge": "stop_condition: x; join: true; mode: run; async: true; delay: 1",
    "trigger": "type: email, host: h",
    "webhook": "port: 8080; path: /hook",
    "storage": "log_messages: false",
    "provider": "type: file, path: x; type: text_file, path: x",
}

WARNED = {
    "top": "observability: {enabled: true}; session_pool: x; acp: x; opencode: x; include_packages: [x]",
    "agui": "startup_delay: 2",
    "worker": "reset_history_on_run: true",
    "stdio": "lazy: true",
    "connection": "priority: 1; wait_for_completion: true",
    "edge": "priority: 1",
    "storage": "default_provider: sql; title_generation_model: x; log_messages: true",
}

CASES = [
    (outcome, form, keys.strip())
    for outcome, table in {"works": WORKS, "error": REFUSED, "warning": WARNED}.items()
    for form, listed in table.items()
    for keys in listed.split(";")
]


@pytest.mark.parametrize(("outcome", "form", "keys"), CASES)
def test_a_key_takes_effect_or_is_named_at_its_line(load, tmp_path, outcome, form, keys):
    (tmp_path / "base.yml").write_text("name: base")
    (tmp_path / "name.yml").write_text("shop")

    def read(written):
        try:
            manifest = load(PRELUDE + FORMS[form] % written)
        except ManifestError as error:
            return None, error.problems
        return manifest.model_dump(), manifest.warnings

    loaded, problems = read(keys)
    if outcome == "works":
        assert problems == ()
        assert loaded != read("")[0]
    else:
        [problem] = problems
        key, value = re.match(r"(\w+): (\w*)", keys).groups()
        assert f"'{value if key in ('type', 'provider') else key}' is not supported" in problem.message
        assert (problem.severity, problem.line) == (outcome, 6)


@pytest.mark.parametrize("skills", ["{paths: [.]}", "[.]"])
def test_top_level_skills_are_the_default_paths_of_the_toolset(load, tmp_path, skills):
    agents = "  b: {model: scripted, tools: [{type: skills, paths: [..]}]}\n"
    [warning] = load(f"{PRELUDE}{agents}skills: {skills}").warnings
    assert ("no agent uses these skills" in warning.message, warning.line) == (True, 7)
    manifest = load(f"{PRELUDE}{agents}  c: {{model: scripted, toolsets: [{{type: skills}}]}}\nskills: {skills}")
    assert [manifest.agents[name].tools[0].paths for name in "bc"] == [(tmp_path / "..",), (tmp_path,)]
    assert manifest.warnings == ()


def test_a_mistake_in_top_level_skills_is_reported_once(problems):
    found = problems(PRELUDE + AGENT % "tools: [{type: skills}]" + "\nskills:\n  paths: [lost]\n  inject: true")
    assert [(problem.line, problem.message[:20]) for problem in found] == [
        (8, "paths[0]: there is n"),
        (9, "the option 'inject' "),
    ]


def test_an_event_handler_that_is_not_built_in_is_a_warning_and_a_misspelt_one_an_error(load, problems):
    others = "{type: callback, import_path: gone.f}, gone.f, {type: builtin, colour: red}"
    manifest = load(PRELUDE + FORMS["team"] % f"event_handlers: [{others}, {{type: builtin}}]")
    assert manifest.teams["t"].event_handlers == ("simple",)
    assert [("is not supported" in warning.message, warning.line) for warning in manifest.warnings] == [(True, 6)] * 3
    [problem] = problems(PRELUDE + AGENT % "event_handlers: [simpel]")
    assert "did you mean 'simple'" in problem.message


def test_an_agent_inherits_what_it_does_not_set(load):
    agents = load("""
        agents:
          last: {inherits: middle, tools: [shop.two]}
          middle: {inherits: first, retries: 3}
          first: {model: "openai:gpt-5", retries: 2, tools: [shop.one], system_prompt: Hi}
    """).agents
    last = agents["last"]
    assert (last.model, last.system_prompt, last.retries) == (agents["first"].model, agents["first"].system_prompt, 3)
    assert [tool.import_path for tool in last.tools] == ["shop.two"]


def test_an_agent_in_a_folder_inherits_a_prompt_too(tmp_path):
    for name, entry in {"first": "{model: scripted, system_prompt: Hi}", "heir": "inherits: first"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "agent.yml").write_text(entry)
        (tmp_path / name / "__init__.py").touch()
    assert load_manifest(tmp_path).agents["heir"].system_prompt[0].content == "Hi"


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("inherits: zed", "no agent is named 'zed'"),
        ("inherits: b", "b -> b"),
        ("model: scripted, tools: [{type: read, requires_confirmation: true}]", "only read"),
        ("model: {identifier: 'anthropic:claude', reasoning_effort: low}", "use 'thinking'"),
    ],
)
def test_a_key_that_could_have_no_effect_is_refused(problems, keys, words):
    [problem] = problems(PRELUDE + FORMS["bare"] % keys)
    assert (words in problem.message, problem.line) == (True, 6)


def test_the_source_reads_every_declared_key():
    """Matches by name only, so it misses an unread key that shares its name with another attribute."""
    source = "".join(path.read_text(encoding="utf-8") for path in SOURCE.rglob("*.py"))
    read = set(re.findall(r"\.(\w+)", source))
    passed_on = {*ModelSettings.__annotations__, *(field.name for field in dataclasses.fields(UsageLimits))}
    passed_on |= {"min_length", "max_length"}  # to pydantic's Field
    passed_on |= set(get_args(Topic))  # listeners are registered by iterating over their topics
    schema = Manifest.model_json_schema(by_alias=False)
    declared = {key for model in (schema, *schema["$defs"].values()) for key in model["properties"]}
    assert declared - read - passed_on == set()


@pytest.mark.slow
def test_validate_needs_no_key_and_starts_and_reaches_nothing(tmp_path):
    names = "Answer = Capability = Layer = agent = f = hear = prompt = step = None"
    (tmp_path / "trap.py").write_text(f"raise SystemExit(9)\n{names}")
    (tmp_path / "agents.yml").write_text(f"""
        tracing: {{endpoint: {URL}}}
        storage: {{url: "postgresql://127.0.0.1:9/pool"}}
        server: {{auth: {{jwt: {{jwks_url: {URL}, issuer: me, audience: you}}}}}}
        mcp_servers: [helper --serve, {URL}, {{type: sse, url: {URL}}}]
        middleware: [trap.Layer]
        listeners: {{run_completed: trap.hear}}
        agents:
          native:
            model: {{models: ["openai:gpt-5", "anthropic:x", {{identifier: "google:x", api_key: "${{SHOP_KEY}}"}}]}}
            system_prompt: {{function: trap.prompt}}
            output_type: {{response_schema: {{import_path: trap.Answer}}}}
            capabilities: [trap.Capability]
            tools: [trap.f, {{type: subagent}}, {{type: file_access}}, {{type: bash}}, {{type: skills}}, {{type: plan}},
                    {{type: search}}, {{type: code}}, {{type: agent_cli}}, {{type: question}},
                    {{type: resources}}, {{type: openapi, spec: {URL}}}]
            triggers: [{{schedule: "* * * * *", prompt: Go}}, {{type: file, paths: [.]}}, {{type: webhook, secret: s}}]
            alerts: [{{metric: x, operator: gt, threshold: 1, webhook: {URL}}}]
          preset: {{type: acp, provider: claude}}
          program: {{type: acp, command: helper}}
          socket: {{type: acp, url: "ws://127.0.0.1:9"}}
          a2a: {{type: a2a, url: {URL}}}
          agui: {{type: agui, endpoint: {URL}}}
          python: {{type: python, import_path: trap.agent}}
        teams: {{team: {{mode: parallel, members: [native, program]}}}}
        graph: {{steps: [{{id: one, function: trap.step}}, {{id: two, agent: team}}]}}
    """)
    script = (
        "import os, sys; from agentpool_server.cli import main;"
        "watched = ('subprocess.', 'os.exec', 'os.fork', 'os.posix_spawn', 'os.system', 'socket.', 'sqlite3.');"
        "sys.addaudithook(lambda event, _: event.startswith(watched) and os._exit(9)); main()"
    )
    env = {name: value for name, value in os.environ.items() if not name.endswith("KEY")}
    command = [sys.executable, "-c", script, "validate", "agents.yml"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False)
    assert (done.returncode, "is valid" in done.stdout) == (0, True), done.stderr
    assert len(load_manifest(tmp_path / "agents.yml", allow_unset=True).agents) == 7
    assert sorted(path.name for path in tmp_path.iterdir()) == ["agents.yml", "trap.py"]
