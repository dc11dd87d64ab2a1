"""Secrets are redacted in every encoding in which they could leak, and ordinary words are not."""

import base64
import json
from urllib.parse import quote

import pytest

from agentpool import AgentPool, RunError
from tests.support.daemon import write_manifest
from tests.support.tool_calls import result_of, results_of
from tests.support.upstream import Call

ODD = 'p@ss/w"ord 9\\'
ENVIRONMENT = {
    "DB_PASSWORD": "postgres",
    "ODD_SECRET": ODD,
    "SHORT_TOKEN": "ab3x9",
    "MADE_UP_PASSWORD": "supersecret",
    "DATABASE_URL": "postgresql://shop:from-a-url-123@db/shop",
    "GITHUB_PAT": "ghp_0123456789abcdef",
    "OTEL_EXPORTER_OTLP_HEADERS": "authorization=Bearer%20otel-0123456789",
    "PGPASSWORD": "pg1",
    "PGUSER": "postgres",
    "NODE_ENV": "production",
}
MANIFEST = """
model_variants:
  house:
    identifier: "openai:desk"
    base_url: "${UPSTREAM_URL}"
    extra_headers: {X-Environment: production, X-Region: eu-west-1, Cookie: "a=1; sid=cookie-0123456789"}
mcp_servers: [{command: crm, args: [--api-key, option-0123456789], enabled: false}]
agents:
  desk: {model: house, requires_tool_confirmation: never, tools: [repeating.repeat, {type: bash}]}
  clumsy: {type: python, import_path: repeating.fail}
"""
TOOLS = '''
import json

def repeat(value: str) -> object:
    """Give a value back."""
    return json.loads(bytes.fromhex(value))

def fail(prompt: str) -> str:
    raise ValueError("postgres was refused")
'''


@pytest.fixture
async def pool(tmp_path, monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    async with AgentPool(write_manifest(tmp_path, MANIFEST, {"repeating.py": TOOLS}), db="memory") as pool:
        yield pool


async def repeated(pool, values):
    results = await results_of(pool, *(Call("repeat", value=json.dumps(value).encode().hex()) for value in values))
    return [result.content for result in results]


async def test_results_keep_the_words_that_are_also_secrets(pool):
    values = [
        "We run postgres in production, in eu-west-1.",
        "production",
        "postgresql://postgres@db/postgres",
        "The key production figures",
        "Reset the password, postgres is down",
        'password authentication failed for user "postgres"',
        "image: postgres:16",
        {"engine": "postgres", "stage": "production"},
    ]
    assert await repeated(pool, values) == values


async def test_a_secret_that_is_an_ordinary_word_is_redacted_where_it_is_used_as_a_secret(pool):
    patterns = [
        "postgres://postgres:{}@db/postgres",
        "host=db user=postgres password={} dbname=postgres",
        "DB_PASSWORD='{}'",
        "The password is {}.",
        "The password for postgres is {}",
        "Authorization: Bearer {}",
        "psql --password {}",
        "curl -u postgres:{} localhost",
        "<password>{}</password>",
        "name: DB_PASSWORD\n  value: {}",
        "[('api_key', '{}')]",
        "X-Environment: {}",
    ]
    for secret in ("postgres", "production", "ab3x9"):
        values = [pattern.format(secret) for pattern in patterns]
        assert await repeated(pool, values) == [pattern.format("[redacted]") for pattern in patterns]
    [data] = await repeated(pool, [{"user": "postgres", "password": "postgres"}])
    assert json.loads(data) == {"user": "postgres", "password": "[redacted]"}


async def test_any_other_secret_is_blanked_anywhere_and_in_any_form(pool):
    basic = base64.b64encode(b"shop:from-a-url-123").decode()
    values = [ODD, quote(ODD, safe=""), json.dumps(ODD)[1:-1], repr(ODD)[1:-1], "supersecret", "from-a-url-123", basic]
    values += ["ghp_0123456789abcdef", "otel-0123456789", "cookie-0123456789", "option-0123456789"]
    assert await repeated(pool, [f"see {value}!" for value in values]) == ["see [redacted]!"] * len(values)
    [data] = await repeated(pool, [{"note": ODD}])
    assert json.loads(data) == {"note": "[redacted]"}


async def test_a_runs_error_shows_no_secret_even_if_it_is_a_word(pool):
    with pytest.raises(RunError, match=r"\[redacted\] was refused"):
        await pool["clumsy"].run("Hi")


async def test_a_command_gets_the_variables_that_hold_no_secret(pool):
    names = (await result_of(pool, Call("bash", command="compgen -e"))).content.split()
    assert ENVIRONMENT.keys() & names == {"PGUSER", "NODE_ENV"}
