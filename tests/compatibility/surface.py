"""Adds what is newly public to `surface.txt`: `.venv/bin/python -m tests.compatibility.surface`.

Each line is one promise, so that an addition only adds lines. This never takes one away.
"""

import inspect
import re
from dataclasses import fields, is_dataclass
from importlib import import_module
from pathlib import Path

import typer
from starlette.routing import Mount, WebSocketRoute

from agentpool import AgentPool
from agentpool.manifest import manifest_schema
from agentpool_server import create_app
from agentpool_server.cli import app as cli
from agentpool_server.rest_api.openapi import document_of
from agentpool_server.rest_api.table import OPERATIONS

SNAPSHOT = Path(__file__).with_name("surface.txt")
MANUAL = Path(__file__).parents[2] / "docs/reference/python.md"
MODULES = ("agentpool", "agentpool.events", "agentpool.evals", "agentpool_server")


def recorded():
    return set(SNAPSHOT.read_text(encoding="utf-8").splitlines())


def current():
    return {*python_names(), *commands(typer.main.get_command(cli)), *routes(), *rest_fields(), *manifest_keys()}


def documented():
    """The members that the manual calls public, by their class."""
    section = MANUAL.read_text(encoding="utf-8").partition("## What is public")[2]
    return {name: re.findall(r"`(.+?)`", cell) for name, cell in re.findall(r"(?m)^\| `([A-Z]\w+)` \|(.*)", section)}


def python_names():
    members = documented()
    for module in map(import_module, MODULES):
        for name in module.__all__:
            thing, path = getattr(module, name), f"python {module.__name__}.{name}"
            yield path
            if inspect.isfunction(thing):
                yield from signature(path, thing)
            elif module.__name__ == "agentpool.events" and is_dataclass(thing):
                yield from (f"{path}.{field.name}" for field in fields(thing))
            elif inspect.isclass(thing):
                for member in members.get(name, ()):
                    yield from class_member(path, thing, member)


def class_member(path, owner, entry):
    name, _, listed = entry.partition("(")
    public = set(re.findall(r"\w+", listed))
    if not name:
        yield from signature(path, owner.__init__, public)
    elif inspect.isroutine(member := getattr(owner, name, None)):
        yield from signature(f"{path}.{name}", member, public)
    elif hasattr(owner, name) or any(_sets(base, name) for base in owner.__mro__ if "agentpool" in base.__module__):
        yield f"{path}.{name}"
    else:
        raise AssertionError(f"docs/reference/python.md names {owner.__name__}.{name}, which does not exist")


def _sets(owner, name):
    return name in inspect.get_annotations(owner) or re.search(rf"self\.{name}\b[^\n(]* = ", inspect.getsource(owner))


def signature(path, function, public=frozenset()):
    """Of the optional parameters, those in `public`, or else all."""
    parameters = [part for part in inspect.signature(function).parameters.values() if part.name != "self"]
    assert public <= {part.name for part in parameters}, (
        f"docs/reference/python.md gives {path} a parameter that it lacks"
    )
    named = [part for part in parameters if part.kind not in (part.VAR_POSITIONAL, part.VAR_KEYWORD)]
    required = ", ".join(part.name for part in named if part.default is part.empty)
    yield f"{path}({required}){' async' if inspect.iscoroutinefunction(function) else ''}"
    for place, part in enumerate(parameters):
        if public and part.name not in public:
            continue
        if part not in named:
            yield f"{path} takes {part.replace(annotation=part.empty)}"
        elif part.default is not part.empty:
            yield f"{path} takes {part.name}{'=' if part.kind is part.KEYWORD_ONLY else f' at {place}'}"


def commands(command, path="cli agentpool"):
    yield path
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    yield from (f"{path} argument {place}: {argument.name}" for place, argument in enumerate(arguments))
    for option in (parameter for parameter in command.params if parameter not in arguments):
        yield from (f"{path} {flag}" for flag in (*option.opts, *option.secondary_opts))
        if option.envvar:
            yield f"{path} ${option.envvar}"
    for name, child in getattr(command, "commands", {}).items():
        yield from commands(child, f"{path} {name}")


def routes():
    pool = AgentPool({"agents": {"desk": {"model": {"type": "scripted", "rules": [{"reply": "Hello"}]}}}}, db="memory")
    yield from _routes(create_app(pool).routes)


def _routes(routes, prefix=""):
    for route in routes:
        path = prefix + re.sub(r"{.*?}", "{}", route.path)
        if isinstance(route, Mount):
            yield from _routes(route.routes, path)
        else:
            methods = {"WEBSOCKET"} if isinstance(route, WebSocketRoute) else route.methods or {"ANY"}
            yield from (f"route {path} {method}" for method in methods - {"HEAD"})


def rest_fields():
    document = document_of(OPERATIONS)
    for path, item in document["paths"].items():
        for method, operation in item.items():
            given = (part for part in operation.get("parameters", ()) if part["in"] != "path")
            yield from (f"rest {path} {method.upper()} {part['in']} {part['name']}" for part in given)
    for name, schema in document["components"]["schemas"].items():
        yield from keys(f"rest {name}", schema)


def manifest_keys():
    schema = manifest_schema()
    for name, part in {"Manifest": schema, **schema["$defs"]}.items():
        yield from keys(f"manifest {name}", part)


def keys(path, schema):
    """Its keys, and the values of those that offer a choice."""
    if not isinstance(schema, dict):
        return
    yield from (f"{path} = {value}" for value in schema.get("enum", [schema["const"]] if "const" in schema else ()))
    for name, part in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from keys(f"{path}.{name}", part)
    for part in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ()), schema.get("items")):
        yield from keys(path, part)


if __name__ == "__main__":
    SNAPSHOT.touch()
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(recorded() | current())), encoding="utf-8")
