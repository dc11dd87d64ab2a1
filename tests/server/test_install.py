"""The package as a user gets it: by pip, into a fresh environment, with nothing pinned."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import httpx2
import openai
import pytest

from agentpool_server.protocols.studio import MEDIA_TYPES
from tests.support import daemon as daemons

ROOT = Path(__file__).parents[2]
ASSETS = "agentpool_server/protocols/studio/assets"
MAX_MEGABYTES = 165

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1200)]


def run(*command, cwd=None):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def size_of(venv):
    """The megabytes of its libraries, without bytecode."""
    return (
        sum(path.stat().st_size for path in (venv / "lib").rglob("*") if path.is_file() and path.suffix != ".pyc") / 1e6
    )


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_serves_the_demo_and_studio_from_another_folder(tmp_path, start_daemon, monkeypatch, source):
    clone, venv = tmp_path / "clone", tmp_path / "venv"
    monkeypatch.setenv("PIP_DISABLE_PIP_VERSION_CHECK", "1")
    run("git", "clone", "--quiet", ROOT, clone)
    run(sys.executable, "-m", "venv", venv)
    size_when_empty = size_of(venv)
    if source == "wheel":
        run(venv / "bin/pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, clone)
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{clone.as_uri()}"
    run(venv / "bin/pip", "install", "--no-compile", package)
    run(venv / "bin/pip", "check")
    size = size_of(venv) - size_when_empty
    print(f"{source}: {len(run(venv / 'bin/pip', 'freeze').splitlines())} packages, {size:.1f} MB")
    assert size < MAX_MEGABYTES

    configs = shutil.copytree(clone / "configs", tmp_path / "my configs")
    assets = files_in(clone / "src" / ASSETS)
    assert files_in(next(venv.glob("lib/*/site-packages")) / ASSETS) == assets  # with the vendored files' licences
    served = {name: content for name, content in assets.items() if name.suffix in MEDIA_TYPES}
    shutil.rmtree(clone)
    monkeypatch.setattr(daemons, "AGENTPOOL", str(venv / "bin/agentpool"))
    daemon = start_daemon(configs / "demo.yml", cold=True)

    with openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="none") as client:
        reply = client.chat.completions.create(model="letter", messages=[{"role": "user", "content": "Order 7?"}])
    assert reply.choices[0].message.content.startswith("Dear customer")
    with httpx2.Client(base_url=daemon.url, trust_env=False, timeout=daemons.DEADLINE) as http:
        assert "<title>Studio</title>" in http.get("/studio/").text
        assert Path("vendor/preact/preact.mjs") in served
        assert {name: http.get(f"/studio/assets/{name}").content for name in served} == served
        (approval,) = http.post("/api/v1/agents/support/invoke", json={"input": "Refund order 7"}).json()["approvals"]
        assert http.post(f"/api/v1/approvals/{approval['id']}/approve").json()["status"] == "completed"
        assert http.get("/a2a/desk/.well-known/agent-card.json").json()["name"] == "desk"

    if source == "wheel":
        (configs / "cases.jsonl").write_text('{"input": "Where is order 7?", "expected_output": "7"}\n')
        evaluation = ("eval", configs / "demo.yml", "desk", configs / "cases.jsonl")
        advice = daemons.run_cli(*evaluation, cold=True).stderr
        assert "needs the 'evals' extra" in advice
        run(*shlex.split(advice.partition("run: ")[2]), cwd=tmp_path)
        assert daemons.run_cli(*evaluation, cold=True).returncode == 0
