import pytest

from agentpool import AgentPool
from tests.support.daemon import write_manifest

MANIFEST = """
model_variants:
  house: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}", api_key: very-secret-key}
server: {drain_timeout: 0}
agents:
  desk:
    model: house
    requires_tool_confirmation: never
    tools: &all
      - type: file_access
      - {type: bash, max_output: 1kB, env: {GREETING: hello}}
      - type: plan
      - type: question
      - type: skills
      - type: resources
      - {type: subagent, agents: [careful]}
  open:
    model: house
    requires_tool_confirmation: never
    tools: [{type: file_access}, {type: bash, sandbox: off, max_output: 1kB, env: {GREETING: hello}}]
  careful: {model: house, tools: *all}
  single: {model: house, tools: [{type: read}, {type: grep}, {type: list_directory}, {type: execution}]}
"""
FILES = {
    "notes.txt": "one\ntwo\ntwo\n",
    "src/app.py": "def main():\n    return 1\n",
    "skills/tea/SKILL.md": "---\nname: tea\ndescription: How to brew tea.\n---\nSteep it. See times.md.\n",
    "skills/tea/times.md": "three minutes",
    "skills/broken/SKILL.md": "no front matter",
}


@pytest.fixture
def config(tmp_path):
    (tmp_path / "outside.txt").write_text("treasure")
    (tmp_path / "project").mkdir()
    return write_manifest(tmp_path / "project", MANIFEST, FILES)


@pytest.fixture
def folder(config):
    return config.parent


@pytest.fixture
async def pool(config):
    async with AgentPool(config) as pool:
        yield pool
