"""`validate` reports what `serve` refuses, in the same words."""

import pytest

from agentpool import AgentPool, ManifestError
from agentpool.build.validation import startup_problems
from agentpool.manifest import load_manifest
from tests.support.daemon import run_cli, write_manifest

LOCAL = "{identifier: 'openai:house', base_url: 'http://127.0.0.1:9'}"


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("model: scripted, capabilities: [{type: no-such-thing}]", "no capability 'no-such-thing'"),
        ("model: scripted, capabilities: [{type: Thinking, args: {hard: 1}}]", "raised TypeError"),
        ("model: scripted, capabilities: [ModelFallback]", "a model of the type fallback"),
        ("model: 'opnai:gpt-6-luna'", "did you mean 'openai'"),
        ("model: {identifier: 'anthropic:m', api_type: chat}", "remove api_type"),
        ("model: {identifier: 'anthropic:m', api_key: k, seed: 1}", "takes no 'seed'"),
        (f"model: {LOCAL}, usage_limits: {{cost_limit: 1}}", "'price'"),
        ("model: scripted, tools: [{type: bash}, {type: bash, requires_confirmation: false}]", "already has a tool"),
        ("model: scripted, tools: [{type: openapi, spec: api.json}]", "OpenAPI 3"),
        ("model: scripted, system_prompt: [{path: prompt.md, variables: {a: 1}}]", "template failed"),
    ],
)
async def test_the_checks_of_validate_report_what_a_starting_pool_refuses(tmp_path, keys, words):
    files = {"api.json": '{"swagger": "2.0"}', "prompt.md": "{{ b }}"}
    config = write_manifest(tmp_path, f"agents: {{desk: {{{keys}}}}}", files)
    problems = startup_problems(load_manifest(config, allow_unset=True))
    assert any(words in problem.message and problem.severity == "error" for problem in problems)
    with pytest.raises(ManifestError) as refused:
        async with AgentPool(config, db="memory"):
            pass
    assert {str(problem) for problem in problems} <= {str(problem) for problem in refused.value.problems}


def test_validate_and_serve_print_the_same_error(tmp_path):
    config = write_manifest(tmp_path, "agents: {desk: {model: scripted, capabilities: [{type: no-such-thing}]}}")
    checked, served = run_cli("validate", config), run_cli("serve", config, "--port", 0)
    assert (checked.returncode, served.returncode) == (2, 2)
    assert "no capability 'no-such-thing'" in checked.stderr
    assert checked.stderr in served.stderr


def test_a_database_that_is_not_supported_is_an_error(tmp_path):
    config = write_manifest(tmp_path, "agents: {desk: {model: scripted}}\nstorage: {url: 'mysql://localhost/db'}")
    done = run_cli("validate", config)
    assert (done.returncode, "mysql" in done.stderr) == (2, True)


def test_what_only_this_machine_lacks_is_a_warning(tmp_path):
    manifest = """
    agents:
      desk: {model: "${NO_SUCH_MODEL}", tools: [absent.refund]}
      local: {model: {identifier: "ollama:m", base_url: "${NO_SUCH_URL}"}}
      hosted: {model: "anthropic:claude-sonnet-5-5"}
    """
    done = run_cli("validate", write_manifest(tmp_path, manifest))
    assert done.returncode == 0, done.stderr
    assert "warning: there is no module 'absent'" in done.stderr


MODULES = {
    "till.py": "import json\nif json:\n    def refund(): ...\ndef setup():\n    global late\n    late = local = 1\n",
    "lazy_till.py": "def __getattr__(name): ...",
    "starred_till.py": "from till import *",
    "broken_till.py": "def refund(:",
    "tills/__init__.py": "from .main import main",
    "tills/main.py": "class main:\n    def refund(): ...",
    "loose_tills/inner/main.py": "def refund(): ...",
}


def problems_with_tool(tmp_path, import_path):
    config = write_manifest(tmp_path, f"agents: {{desk: {{model: scripted, tools: ['{import_path}']}}}}", MODULES)
    return config, startup_problems(load_manifest(config))


@pytest.mark.parametrize(
    ("import_path", "words"),
    [
        ("till.refnud", "has no 'refnud'; did you mean 'refund'?"),
        ("till:local", "has no 'local'"),
        ("tills.main.refund", "main.py has no 'refund'"),
        ("tills.other:refund", "has no 'other'"),
        ("loose_tills.inner.main:pay", "has no 'pay'"),
        ("loose_tills.outer.main:refund", "no module 'outer'"),
        ("broken_till.refund", "SyntaxError"),
    ],
)
async def test_an_import_path_that_the_source_shows_to_be_wrong_is_an_error(tmp_path, import_path, words):
    config, [problem] = problems_with_tool(tmp_path, import_path)
    assert (problem.severity, words in problem.message) == ("error", True)
    with pytest.raises(ManifestError, match="cannot import"):
        async with AgentPool(config, db="memory"):
            pass


@pytest.mark.parametrize(
    "import_path",
    [
        *("till.refund", "till:late", "till.json.loads", "lazy_till.anything", "starred_till.refund"),
        *("tills:main.refund", "loose_tills.inner.main.refund", "os.path:join", "math.sqrt"),
    ],
)
def test_an_import_path_that_may_be_right_is_passed(tmp_path, import_path):
    assert problems_with_tool(tmp_path, import_path)[1] == []


def test_a_name_that_an_installed_module_lacks_is_a_warning(tmp_path):
    _, [problem] = problems_with_tool(tmp_path, "json.lods")
    assert (problem.severity, "did you mean 'loads'" in problem.message) == ("warning", True)
