"""The package as a user gets it: by pip, into a fresh environment, with nothing pinned."""

import shutil
import subprocess
import sys
from pathlib import Path

import openai
import pytest

from tests.support import daemon as daemons

ROOT = Path(__file__).parents[2]
MANIFEST = """
agents:
  desk:
    model: {type: scripted, rules: [{call: {tool: find_order, arguments: {order_id: 7}}, reply: "{result}"}]}
    tools: [shop.find_order]
"""


def run(*command, cwd=None):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.soak
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("source", [".", "git+file://{}"])
def test_an_installed_copy_serves_a_manifest_from_another_folder(tmp_path, start_daemon, monkeypatch, source):
    clone, venv = tmp_path / "clone", tmp_path / "venv"
    run("git", "clone", "--quiet", ROOT, clone)
    run(sys.executable, "-m", "venv", venv)
    run(venv / "bin/pip", "install", "--disable-pip-version-check", source.format(clone), cwd=clone)
    shutil.rmtree(clone)
    monkeypatch.setattr(daemons, "AGENTPOOL", str(venv / "bin/agentpool"))
    with openai.OpenAI(base_url=f"{start_daemon(MANIFEST).url}/v1", api_key="none") as client:
        reply = client.chat.completions.create(model="desk", messages=[{"role": "user", "content": "Where is it?"}])
    assert reply.choices[0].message.content == "order 7 has shipped"
