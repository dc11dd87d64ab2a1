import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def copy_example(tmp_path_factory):
    """Gives the manifest of a copy, which leaves out the `.env` and the token of whoever uses the example here."""

    def copy(name):
        source, folder = Path(__file__).parents[2] / "configs" / name, tmp_path_factory.mktemp(name)
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns(".*", "__pycache__"), dirs_exist_ok=True)
        return folder / "agents.yml"

    return copy


@pytest.fixture(scope="module")
def model_env(upstream):
    return {"AGENTPOOL_MODEL": "openai-chat:alpha", "OPENAI_BASE_URL": upstream.url, "OPENAI_API_KEY": "unused"}
