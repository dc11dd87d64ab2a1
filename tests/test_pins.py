"""A library may change a private name in any minor version, so each whose private names we use is pinned to one."""

import ast
import re
import tomllib
from importlib.metadata import packages_distributions, version

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.test_docs import ROOT

# Private attributes and overridden private methods, which no import shows.
USED_THROUGH_OBJECTS = {"anthropic", "httpx2", "openai", "pydantic-ai-slim"}


def imported_privately():
    modules = set()
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = (prefix + alias.name for alias in node.names)
                modules |= {name.partition(".")[0] for name in names if re.search(r"\._(?!_)", name)}
    owners = packages_distributions()
    return {canonicalize_name(owner) for module in modules for owner in owners.get(module, ())} - {"agentpool"}


@pytest.fixture(scope="module")
def requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    groups = project["dependencies"], *project["optional-dependencies"].values()
    return [Requirement(line) for group in groups for line in group]


def test_a_library_whose_private_names_are_used_is_pinned_to_its_minor_version(requirements):
    def is_pinned(name):
        major, minor = Version(version(name)).release[:2]
        specifiers = [found.specifier for found in requirements if canonicalize_name(found.name) == name]
        others = f"{major}.{minor + 1}", f"{major}.{minor - 1}.99" if minor else f"{major - 1}.99"
        return any(not any(other in specifier for other in others) for specifier in specifiers)

    assert {"openai", "mcp"} <= (found := imported_privately())
    assert {name for name in found | USED_THROUGH_OBJECTS if not is_pinned(name)} == set()


def test_a_plain_install_can_use_a_socks_proxy(requirements):
    assert any(found.name == "httpx2" and "socks" in found.extras for found in requirements)
