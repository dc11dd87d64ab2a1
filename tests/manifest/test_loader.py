"""Reading a manifest's files: encodings, YAML errors, INHERIT, variables and `.env`."""

import os
import subprocess
import sys

import pytest

from agentpool import AgentPool
from agentpool.errors import ManifestError
from agentpool.manifest import load_manifest
from agentpool.manifest.tools import OpenApiConfig
from agentpool.tools.openapi_document import read_document

HELLO = "agents:\n  a: {model: scripted, description: blå}\n"
BOMB = "x-0: &a0 [x]\n" + "".join(f"x-{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 15))
VARIANT_BOMB = "model_variants:\n  m0: scripted\n" + "".join(
    f"  m{n}: {{models: [{f'm{n - 1}, ' * 9}]}}\n" for n in range(1, 15)
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_files_from_any_editor_are_read(load, encoding):
    assert load(HELLO.replace("\n", "\r\n").encode(encoding)).agents["a"].description == "blå"


def test_a_file_in_a_code_page_is_read_with_a_warning(load, tmp_path, caplog):
    (tmp_path / ".env").write_bytes("SHOP_CITY=Tromsø\n".encode("cp1252"))
    manifest = load((HELLO + "name: ${SHOP_CITY}").encode("cp1252"))
    assert (manifest.name, manifest.agents["a"].description) == ("Tromsø", "blå")
    assert [message.partition(" is not UTF-8")[0] for message in caplog.messages] == [
        str(tmp_path / name) for name in (".env", "agents.yml")
    ]


@pytest.mark.parametrize("text", ["a", "é", "%PDF-1.7 é", "# coding: cp1251\nдля", "\x1b[1m\x1b[0m"])
def test_valid_utf_8_is_never_read_as_anything_else(load, tmp_path, text):
    (tmp_path / "tone.md").write_bytes(text.encode())
    manifest = load("agents: {a: {model: scripted, system_prompt: {path: tone.md}}}")
    assert manifest.agents["a"].system_prompt[0].read() == text


@pytest.mark.parametrize("name", [".env", "prompts.json", "tone.md"])
def test_a_binary_file_beside_the_manifest_is_named(problems, tmp_path, name):
    (tmp_path / "tone.md").write_text("Be brief.")
    (tmp_path / name).write_bytes(b"A=1\nB=\0\n")
    [problem] = problems("agents: {a: {model: scripted, system_prompt: {path: tone.md}}}")
    assert str(tmp_path / name) in str(problem) and "UTF-8" in problem.message


@pytest.mark.parametrize("text", ["off", "no", "1:30", "1.10", "007", "true", "2026-01-01", "a {word} and $5"])
def test_a_text_field_keeps_what_was_written(load, text):
    assert load(f"{HELLO}name: {text}").name == text


def test_a_boolean_field_takes_yes_and_no(load):
    assert load(f"{HELLO}server: {{allow_private_urls: yes}}").server.allow_private_urls is True
    assert load(f"{HELLO}server: {{allow_private_urls: off}}").server.allow_private_urls is False


@pytest.mark.parametrize(
    ("content", "line", "words"),
    [
        (b"", 1, "is empty"),
        (b"# nothing\n- a\n", 2, "must be a map"),
        (b"agents:\n\ta: {}\n", 2, "tab"),
        (b"name: x\nagents: 'open\n\n\n", 2, "missing quote"),
        (b"name: x\nagents: {a: {model: ${M}}}\n", 2, "put ${NAME} in quotes"),
        (b"name: x\n---\nname: y\n", 2, "remove this '---'"),
        (b"name: x\nagents: \x01\n", 2, "UTF-8"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", 1, "not text"),
        (b'name: "\\U99999999"', 1, "not valid YAML"),
        ("name:\xa0x\nagents: {}\n".encode(), 1, "no-break space"),
        (b"```yaml\nname: x\n```\n", 1, "remove the ```"),
        (b"name: *gone", 1, "no anchor"),
        (HELLO.encode() + b'name: "\\ud800"', 3, "half a character"),
        (HELLO.encode() + b"name: !!python/name:os.getcwd", 3, "tag"),
        (HELLO.encode() + b"name: !include gone.yml", 3, "there is no file"),
        (b"name: !include agents.yml", 1, "contain itself"),
        (b"name: &a [*a]", 1, "contain itself"),
        (b"name: " + b"[" * 100_000, 1, "nested"),
        (BOMB.encode(), 1, "fewer aliases"),
        pytest.param(VARIANT_BOMB.encode(), None, "too large", marks=pytest.mark.soak),
        (HELLO.encode() + b"INHERIT: agents.yml", 3, "inherits from itself"),
        (HELLO.encode() + b"INHERIT: gone.yml", 3, "there is no file"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_broken_file_gives_one_located_problem(problems, content, line, words):
    [problem] = problems(content)
    assert words in problem.message
    assert line in (None, problem.line)


@pytest.mark.parametrize(
    ("name", "words"), [("gone.yml", "no file"), ("gone/agents.yml", "no file"), ("", "no agents")]
)
def test_a_path_that_is_no_file_is_named(tmp_path, name, words):
    with pytest.raises(ManifestError, match=words) as raised:
        load_manifest(tmp_path / name)
    assert raised.value.problems[0].file == str(tmp_path / name)


def test_inherited_maps_merge_and_lists_join_and_keep_their_places(load, tmp_path):
    (tmp_path / "base.yml").write_text("agents:\n  a:\n    model: a:b\n    retries: 4\n    tools: [shop.one]\n")
    (tmp_path / "middle.yml").write_text("INHERIT: base.yml\nname: !include name.yml")
    (tmp_path / "name.yml").write_text("shop")
    manifest = load("INHERIT: [base.yml, middle.yml]\nagents:\n  a: {model: scripted, tools: [shop.two]}")
    agent = manifest.agents["a"]
    assert (manifest.name, agent.model.type, agent.retries) == ("shop", "scripted", 4)
    assert [tool.import_path for tool in agent.tools] == ["shop.one", "shop.two"]
    places = [manifest.problem(("agents", "a", "tools", index), "") for index in (0, 1)]
    assert [(place.file, place.line) for place in places] == [(str(tmp_path / "base.yml"), 5), (str(manifest.path), 3)]


def test_a_prompt_file_is_found_from_the_manifests_folder(load, tmp_path):
    (tmp_path / "tone.md").write_text("Braces {{ stay")
    manifest = load("agents: {a: {model: scripted, system_prompt: {path: tone.md}}}")
    assert manifest.agents["a"].system_prompt[0].path == tmp_path / "tone.md"
    with pytest.raises(ManifestError, match="not a Jinja2 template"):
        load("agents: {a: {model: scripted, system_prompt: {path: tone.md, variables: {x: 1}}}}")


@pytest.mark.parametrize(
    ("written", "expanded"),
    [
        ("'${SHOP_SET}-${SHOP_SET}'", "v-v"),
        ("'${SHOP_EMPTY:-d}${SHOP_EMPTY}'", "d"),
        ("'${SHOP_UNSET:-${SHOP_SET}}'", "v"),
        ("'$${SHOP_UNSET} {\"a\": 1} $HOME'", '${SHOP_UNSET} {"a": 1} $HOME'),
        ("'${SHOP_TRICKY}'", "${SHOP_SET}: [x"),
        ("!ENV SHOP_SET", "v"),
        ("!ENV [SHOP_UNSET, d]", "d"),
    ],
)
def test_variables_expand_once(load, monkeypatch, written, expanded):
    for name, value in {"SHOP_SET": "v", "SHOP_EMPTY": "", "SHOP_TRICKY": "${SHOP_SET}: [x"}.items():
        monkeypatch.setenv(name, value)
    assert load(f"{HELLO}name: {written}").name == expanded


def test_dotenv_fills_in_for_the_real_environment(load, tmp_path, monkeypatch):
    (tmp_path / ".env").write_text("SHOP_A=file\nSHOP_B=file\nSHOP_API_KEY=sk-from-dotenv\n")
    monkeypatch.setenv("SHOP_A", "real")
    manifest = load(HELLO + "name: ${SHOP_A} ${SHOP_B}")
    assert manifest.name == "real file"
    assert manifest.environment == {"SHOP_B": "file", "SHOP_API_KEY": "sk-from-dotenv"}
    assert "sk-from-dotenv" in manifest.secrets
    assert "SHOP_B" not in os.environ


def test_an_unset_variable_is_one_error_or_one_warning_in_any_field(load, problems):
    content = """
        default_agent: ${SHOP_UNSET}
        storage: {url: "${SHOP_UNSET}"}
        mcp_servers: [{url: "${SHOP_UNSET}", timeout: "${SHOP_UNSET}", enabled: "${SHOP_UNSET}"}]
        agents:
          a:
            model: ${SHOP_UNSET}
            end_strategy: ${SHOP_UNSET}
            output_type: ${SHOP_UNSET}
            system_prompt: {path: "${SHOP_UNSET}/tone.md"}
    """
    for severity, found in {"error": problems(content), "warning": load(content, allow_unset=True).warnings}.items():
        assert len(found) == content.count("SHOP_UNSET")
        assert all(problem.severity == severity and "SHOP_UNSET is not set" in problem.message for problem in found)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_every_file_of_a_manifest_may_come_from_windows(tmp_path, upstream, monkeypatch, encoding):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    folder = tmp_path / "My Agents 日本"
    folder.mkdir()
    files = {
        ".env": "SHOP_CITY=서울\n",
        "base file.yml": f"model_variants:\n  house: {{identifier: 'openai:alpha', base_url: '{upstream.url}'}}\n",
        "tone.md": "简短\n回答\n",
        "prompts.json": '{"prompt_versions":\n{"a": {"versions": {"v2": "短く"}}}}\n',
        "agents.yml": "INHERIT: base file.yml\nagents:\n  a:\n    model: house\n    system_prompt:\n"
        '    - path: tone.md\n    - |\n      ${SHOP_CITY}\n      {"a": 1} {word}\n    - off\n',
    }
    for name, text in files.items():
        (folder / name).write_text(text, encoding=encoding, newline="\r\n")
    async with AgentPool(folder / "agents.yml", db="memory") as pool:
        await pool["a"].run(f"saved as {encoding}")
        assert pool.manifest.agents["a"].prompt_versions.versions["v2"].system_prompt[0].content == "短く"
    [request] = upstream.requests_for(f"saved as {encoding}")
    assert request.messages[0]["content"] == '简短\n回答\n\n서울\n{"a": 1} {word}\n\noff'


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("prompts.json", b'{"a": "x",\n"a": "y"}', "'a' is set twice"),
        ("agents.yml", "agents:\n\ta: {}\n".encode("utf-16"), "tab"),
        ("agents.yml", b"name: x\n  \tagents: {}\n", "tab"),
    ],
)
def test_a_broken_file_beside_the_manifest_is_named_with_its_line(tmp_path, name, content, words):
    (tmp_path / "agents.yml").write_text(HELLO, encoding="utf-8")
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ManifestError, match=words) as raised:
        load_manifest(tmp_path / "agents.yml")
    assert [(problem.file, problem.line) for problem in raised.value.problems] == [(str(tmp_path / name), 2)]


def test_a_wrong_value_in_the_prompts_file_is_named_at_its_line(problems, tmp_path):
    lines = [
        '{"note": "a \\" {[ text: , \\\\", "prompt_versions": {"a": {',
        '\t"versions": {"v2": {"system_prompt": ["\\ud83d\\ude00", "${KEPT}"],',
        '\t\t"settings": {"temperature": true,',
        '\t\t\t"sed": 1}}},',
        '\t"default":',
        '\t\t"v3"}}}',
    ]
    (tmp_path / "prompts.json").write_text("\n".join(lines))
    found = problems(HELLO)
    assert {problem.file for problem in found} == {str(tmp_path / "prompts.json")}
    assert [(problem.line, problem.column) for problem in found] == [(3, 31), (4, 4), (6, 3)]


def test_a_line_of_dotenv_that_cannot_be_read_is_a_warning_without_its_text(load, tmp_path):
    (tmp_path / ".env").write_text("SHOP_A=1\n\nSHOP_KEY: hunter-two\nSHOP_B=${SHOP_A}2\n")
    manifest = load(HELLO)
    [warning] = manifest.warnings
    assert (warning.file, warning.line, "hunter" in warning.message) == (str(tmp_path / ".env"), 3, False)
    assert manifest.environment == {"SHOP_A": "1", "SHOP_B": "12"}


def test_the_files_to_watch_include_those_that_left_no_value(load, tmp_path):
    (tmp_path / "base.yml").write_text("agents: {a: {model: scripted}}")
    assert tmp_path / "base.yml" in load(f"{HELLO}INHERIT: base.yml").files()
    (tmp_path / "b").mkdir()
    (tmp_path / "b/agent.yml").write_text("model: scripted")
    (tmp_path / "b/prompts.json").write_text('{"system": "Hi"}')
    assert tmp_path / "b/prompts.json" in load_manifest(tmp_path).files()


def test_dotenv_can_be_exported_in_a_locale_that_lacks_its_letters(tmp_path):
    (tmp_path / ".env").write_text("SHOP_CITY=서울", encoding="utf-8")
    script = (
        "import os; from agentpool.manifest import parse_manifest;"
        "manifest = parse_manifest({'name': '${SHOP_CITY}', 'agents': {'a': {'model': 'scripted'}}}, '.');"
        "os.environ.update(manifest.environment); os.write(1, os.environb[b'SHOP_CITY'] + manifest.name.encode())"
    )
    env = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=env) == "서울서울".encode()


def test_an_openapi_file_may_come_from_windows(tmp_path):
    (tmp_path / "api.yml").write_text("openapi: 3.1.0\ninfo: {title: blå}\n", encoding="utf-16", newline="\r\n")
    assert read_document(OpenApiConfig(spec="api.yml"), tmp_path)["info"] == {"title": "blå"}
