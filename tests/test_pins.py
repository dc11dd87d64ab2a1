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
MODEL_LIBRARIES = ("anthropic", "genai_prices", "httpx2", "openai", "pydantic_ai", "pydantic_graph")
LOWLEVEL = ROOT / "src/agentpool/models/lowlevel"
PRIVATE = re.compile(r"\._(?!_)")
MAY_IMPORT_PRIVATELY = re.compile(r"^ *(from|import) (?!__future__)(.*\b_|.*\([^)]*\b_)", re.MULTILINE)


def private_imports(path):
    """The dotted names with a private part that a file imports."""
    source = path.read_text(encoding="utf-8")
    if not MAY_IMPORT_PRIVATELY.search(source):  # parsing every file would take seconds
        return
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from filter(PRIVATE.search, (prefix + alias.name for alias in node.names))


def private_attributes(path):
    """The private attributes that a file uses on any object but `self`."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Attribute) and PRIVATE.match(f".{node.attr}") and ast.unparse(node.value) != "self":
            yield ast.unparse(node)


def imported_privately():
    modules = {name.partition(".")[0] for path in (ROOT / "src").rglob("*.py") for name in private_imports(path)}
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

    assert {"pydantic-ai-slim", "mcp"} <= (found := imported_privately())
    assert {name for name in found | USED_THROUGH_OBJECTS if not is_pinned(name)} == set()


def test_only_the_lowlevel_package_imports_private_names_of_the_libraries_for_models():
    folders = {
        path.parent
        for path in (ROOT / "src").rglob("*.py")
        if any(name.partition(".")[0] in MODEL_LIBRARIES for name in private_imports(path))
    }
    assert folders == {LOWLEVEL}


def test_only_the_lowlevel_package_uses_private_attributes_in_the_code_for_models_and_agents():
    paths = [*LOWLEVEL.parent.rglob("*.py"), *(ROOT / "src/agentpool/agents").glob("*.py")]
    uses = {path: found for path in paths if (found := list(private_attributes(path)))}
    assert {path.parent for path in uses} == {LOWLEVEL}, uses


def test_a_plain_install_can_use_a_socks_proxy(requirements):
    assert any(found.name == "httpx2" and "socks" in found.extras for found in requirements)
