"""The reference pages, made from the code. `scripts/reference` writes them."""

import json
import re
from collections.abc import Iterable, Iterator
from inspect import cleandoc
from pathlib import Path
from typing import Any

import typer

from agentpool.manifest import Manifest, manifest_schema, validation
from agentpool.manifest.dialect import ONE_OR_MORE, SHORTHANDS
from agentpool_server.cli import app

Schema = dict[str, Any]

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
NOTICE = "<!-- Written by scripts/reference. Change the code, then run that. -->"
SCALARS = {"string": "text", "integer": "whole number", "number": "number", "boolean": "true or false"}
SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
CAPITALS = {"a2a": "A2A", "agui": "AG-UI", "oauth": "OAuth", "openapi": "OpenAPI"} | {
    word: word.upper() for word in ("acp", "api", "cel", "http", "jwt", "mcp")
}


def pages() -> dict[Path, str]:
    parts = {"manifest.md": manifest_page(), "cli.md": cli_page()}
    return {FOLDER / name: "\n\n".join(filter(None, [NOTICE, *blocks])) + "\n" for name, blocks in parts.items()}


def table(heads: list[str], rows: Iterable[Iterable[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows]
    return "\n".join(["| " + " | ".join(heads) + " |", "|---" * len(heads) + "|", *lines]) if lines else ""


def prose(text: str | None) -> str:
    """One line of Markdown, in which angle brackets outside code stay text."""
    return re.sub(r"(`[^`]*`)|<", lambda found: found[1] or r"\<", " ".join((text or "").split()))


def code(value: object) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def title(model: str) -> str:
    name = model.removesuffix("Config").replace("OpenApi", "Openapi").replace("OAuth", "Oauth")
    words = " ".join(CAPITALS.get(word.lower(), word.lower()) for word in re.findall(r"[A-Z][a-z0-9]*", name))
    return words[0].upper() + words[1:]


def link(model: str) -> str:
    return f"[{title(model)}](#{title(model).lower().replace(' ', '-')})"


def manifest_page() -> Iterator[str]:
    schema = Manifest.model_json_schema()
    yield "# Manifest reference"
    yield (
        "Every key of a manifest. [The manifest](../guides/manifest.md) explains files, variables and shorthands. "
        "A duration is a number of seconds, or is written `500ms`, `30s`, `5m`, `2h` or `7d`."
    )
    models = {"Manifest": schema}
    collect(schema["properties"], schema["$defs"], models)
    widened = manifest_schema()
    later = {name for names in unions(schema) for name in names[1:]}
    for name, model in models.items():
        written = widened["$defs"].get(name, widened)
        keys = written.get("anyOf", [written])[0]["properties"]
        if name in later:  # a map without a type is the first of its union
            model["properties"]["type"].pop("default", None)
        yield from model_section(name, model, {key: keys[key] for key in keys if key not in model["properties"]})
    yield from unsupported_section()


def collect(part: object, definitions: dict[str, Schema], models: dict[str, Schema]) -> None:
    """Add the models that a part of the schema refers to, in the order in which a reader meets them."""
    for name in re.findall(r'"\$ref": "#/\$defs/(\w+)"', json.dumps(part)):
        if name not in models:
            models[name] = definitions[name]
            collect(definitions[name], definitions, models)


def unions(schema: Schema) -> list[list[str]]:
    return [re.findall(r"\$defs/(\w+)", members) for members in re.findall(r'"oneOf": \[(.*?)\]', json.dumps(schema))]


def model_section(name: str, model: Schema, spellings: Schema) -> Iterator[str]:
    shorthand = next((key for config, key in SHORTHANDS.items() if config.__name__ == name), None)
    single = next((keys for config, keys in ONE_OR_MORE.items() if config.__name__ == name), ())
    yield f"## {title(name)}"
    yield prose(model.get("description")) + (f" Plain text stands for its `{shorthand}`." if shorthand else "")
    rows = [
        (
            code(key),
            ("one, or a " if key in single else "") + kind_of(field),
            "required" if key in model.get("required", ()) else default_of(field),
            prose(field.get("description")),
        )
        for key, field in sorted(model["properties"].items(), key=lambda entry: entry[0] != "type")
    ]
    rows += [(code(key), "", "", prose(field["description"])) for key, field in spellings.items()]
    yield table(["Key", "Value", "Default", "Meaning"], rows)


def kind_of(field: Schema) -> str:
    kind = field.get("type")
    if "$ref" in field:
        return link(field["$ref"].rpartition("/")[2])
    if "const" in field or "enum" in field:
        return " or ".join(map(code, field.get("enum") or [field["const"]]))
    if choices := field.get("anyOf") or field.get("oneOf"):
        if any("pattern" in choice for choice in choices) and any(c.get("type") == "integer" for c in choices):
            return "size, such as `30kB`"
        return " or ".join(dict.fromkeys(kind_of(choice) for choice in choices if choice.get("type") != "null"))
    if kind == ["number", "string"]:
        return "duration"
    if kind == "array":
        return f"list of {kind_of(field['items'])}"
    if kind == "object":
        values = field.get("additionalProperties", True)
        return "map" if values is True else f"map of {kind_of(values)}"
    bounds = ", ".join(f"{sign} {field[key]:g}" for key, sign in BOUNDS.items() if key in field)
    return f"{SCALARS.get(kind or '', 'anything')} {bounds}".strip()


def default_of(field: Schema) -> str:
    value = field.get("default")
    if value in (None, "", [], {}):
        return ""
    if kind_of(field) == "duration" and value:
        unit = next((unit for unit, seconds in SECONDS.items() if value % seconds == 0), "s")
        return code(f"{value / SECONDS[unit]:g}{unit}")
    return code(value)


def unsupported_section() -> Iterator[str]:
    def named(words: str) -> str:
        return ", ".join(map(code, words.split()))

    yield "## Not supported"
    yield (
        "These keys from other manifests of this dialect are recognised, and reported with their line. "
        "One that is empty, or asks for what happens anyway, is only a warning."
    )
    owners = [" or ".join(title(owner.__name__) for owner in keys.owners) for keys in validation.UNSUPPORTED_KEYS]
    rows = [
        (where, named(k.errors), named(k.warnings))
        for where, k in zip(owners, validation.UNSUPPORTED_KEYS, strict=True)
    ]
    yield table(["In", "An error", "Ignored, with a warning"], rows)
    rows = [(title(family.__name__), named(types)) for family, types in validation.UNSUPPORTED_TYPES.items()]
    yield table(["In place of", "A `type` that is an error"], rows)
    yield table(
        ["Not supported", "Instead"], [(code(name), advice) for name, advice in validation.REPLACEMENTS.items()]
    )


def cli_page() -> Iterator[str]:
    yield "# Command reference"
    yield "Every command and option. [The command line](../start/cli.md) explains how they behave. All take `--help`."
    yield from command_section("agentpool", typer.main.get_command(app))


def command_section(name: str, command: Any) -> Iterator[str]:
    parameters = [parameter for parameter in command.params if not parameter.hidden]
    commands = {word: sub for word, sub in getattr(command, "commands", {}).items() if not sub.hidden}
    arguments = [spelling_of(p) for p in parameters if p.param_type_name == "argument"]
    usage = [name, *arguments, *["[OPTIONS]"] * (len(parameters) > len(arguments)), *["COMMAND"] * bool(commands)]
    yield f"## {name}"
    yield from map(prose, cleandoc(command.help or "").split("\n\n"))
    yield f"```text\n{' '.join(usage)}\n```"
    yield table(["Argument or option", "Default", "Meaning"], map(parameter_row, parameters))
    for word, sub in commands.items():
        yield from command_section(f"{name} {word}", sub)


def spelling_of(parameter: Any) -> str:
    choices = getattr(parameter.type_descriptor.annotation, "__args__", ())
    listed = "|".join(choices) if all(isinstance(choice, str) for choice in choices) else ""
    value = listed or parameter.metavar or parameter.name.upper()
    if parameter.param_type_name == "argument":
        return value if parameter.required or value.startswith("[") else f"[{value}]"
    flags = ", ".join([*parameter.opts, *parameter.secondary_opts])
    return flags if parameter.is_flag else f"{flags} {value}"


def parameter_row(parameter: Any) -> tuple[str, str, str]:
    value = str(parameter.default) if isinstance(parameter.default, Path) else parameter.default
    default = (
        "required" if parameter.required else "" if value is None or value is False or value == "" else code(value)
    )
    return code(spelling_of(parameter)), default, prose(parameter.help)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
