from textwrap import dedent

import pytest

from agentpool.errors import ManifestError
from agentpool.manifest import load_manifest


@pytest.fixture
def load(tmp_path):
    """Write a manifest, and load it."""

    def load(content, **options):
        path = tmp_path / "agents.yml"
        path.write_bytes(content if isinstance(content, bytes) else dedent(content).lstrip("\n").encode())
        return load_manifest(path, **options)

    return load


@pytest.fixture
def problems(load):
    """The problems of a manifest that must not load."""

    def problems(content, **options):
        with pytest.raises(ManifestError) as raised:
            load(content, **options)
        return raised.value.problems

    return problems
