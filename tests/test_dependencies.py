"""pyproject.toml declares what the code imports, and nothing else without a reason."""

import ast
import re
import sys
import tomllib
from functools import cache
from importlib.metadata import distributions

from tests.test_docs import ROOT

NOT_IMPORTED = {
    "jsonref": "FastMCP's OpenAPI parser imports it",
    "openapi-pydantic": "FastMCP's OpenAPI parser imports it",
    "python-socks": "websockets imports it to go through a SOCKS proxy",
    "tzdata": "zoneinfo reads it where the system has no time zones",
}


def normalized(requirement):
    return re.sub(r"[_.]", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    groups = project["dependencies"], *project["optional-dependencies"].values()
    return {normalized(requirement) for group in groups for requirement in group} - {"agentpool"}


def imported_modules():
    for path in (*(ROOT / "src").rglob("*.py"), *(ROOT / "configs").rglob("*.py")):
        own = {"agentpool", "agentpool_server", *sys.stdlib_module_names}
        own |= {neighbour.stem for neighbour in path.parent.glob("*.py") if "configs" in path.relative_to(ROOT).parts}
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from (name for alias in node.names if (name := prefix + alias.name).split(".")[0] not in own)


@cache
def imported():
    """By file, since several distributions share the names `google`, `opentelemetry` and `langgraph`."""
    owners = {
        re.sub(r"(/__init__)?\.py$", "", line.partition(",")[0]).replace("/", "."): name
        for distribution in distributions()
        for name in [normalized(distribution.name)]
        for line in (distribution.read_text("RECORD") or "").splitlines()
    }

    def owner(module):
        return owners.get(module) or (owner(module.rpartition(".")[0]) if "." in module else module)

    return set(map(owner, imported_modules()))


def test_every_library_that_is_imported_is_declared():
    assert imported() - declared() == set()


def test_every_library_that_is_declared_is_imported_or_has_a_reason():
    assert declared() - imported() == NOT_IMPORTED.keys()
