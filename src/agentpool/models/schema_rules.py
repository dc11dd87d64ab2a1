"""Rewrites a tool's JSON Schema into a form that providers accept, and a model's arguments back.

One refused schema fails every request that offers the tool. A gateway hides which provider is behind it, so the rules
of all of them are applied together. What is relaxed here is still checked by the tool or its server.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, cast

Schema = dict[str, Any]

_COMBINATORS = ("allOf", "anyOf", "oneOf")
_NOT_AT_THE_TOP = ("not", "enum", "const", "if", "then", "else")
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SINGLE_SCHEMAS = ("items", "additionalProperties", "contains", "not", "if", "then", "else", "propertyNames")
_TYPES = {name: name for name in ("object", "array", "string", "number", "integer", "boolean", "null")} | {
    "dict": "object",
    "list": "array",
    "str": "string",
    "file": "string",
    "float": "number",
    "int": "integer",
    "bool": "boolean",
}
_NOT_IN_A_NAME = re.compile(r"[^a-zA-Z0-9_.-]")
_LONGEST_NAME = 64


def reshape(schema: Schema, *, rename: bool) -> Schema:
    """A copy that is one plain object at the top. With `rename`, its parameters have names that Anthropic allows."""
    result = _normalised(_flattened(schema, schema))
    if rename and (names := safe_names(result["properties"])):
        result["properties"] = {names.get(name, name): value for name, value in result["properties"].items()}
        if "required" in result:
            result["required"] = [names.get(name, name) for name in result["required"]]
    return result


def must_stay_open(schema: Schema) -> bool:
    """Whether strict mode, which closes each object to its own `properties`, would refuse arguments that are valid."""
    if "properties" not in schema and schema.get("additionalProperties") is not False:
        return True
    return _has_open_object(schema, is_top=True)


def fit(arguments: Schema, schema: Schema) -> Schema:
    """The arguments for the real `schema`, from those that a model gave for the reshaped one."""
    flat = _flattened(schema, schema)
    real = {safe: name for name, safe in safe_names(flat["properties"]).items() if name not in arguments}
    arguments = {real.get(name, name): value for name, value in arguments.items()}
    if any(key in schema for key in _COMBINATORS):  # models fill the other alternatives' parameters with blanks
        given = {name: value for name, value in arguments.items() if value not in (None, "", [], {})}
        if given != arguments and not _is_valid(arguments, schema) and _is_valid(given, schema):
            return given
    return _fitted(arguments, flat, schema)


def safe_names(names: Iterable[str]) -> dict[str, str]:
    """A distinct replacement for each name that Anthropic refuses, such as `filter[name]` or `$top`."""
    taken, replacements = set(names), dict[str, str]()
    for name in sorted(taken):
        stem = safe = _NOT_IN_A_NAME.sub("_", name)[:_LONGEST_NAME] or "_"
        if safe == name:
            continue
        number = 1
        while safe in taken:
            number += 1
            safe = f"{stem[: _LONGEST_NAME - 8]}_{number}"
        taken.add(safe)
        replacements[name] = safe
    return replacements


def _flattened(schema: Schema, root: Schema, resolved: dict[str, Schema] | None = None) -> Schema:
    """One object with the properties of all that `schema` combines. It requires what every alternative requires."""
    result = {key: value for key, value in schema.items() if key not in ("$ref", *_COMBINATORS, *_NOT_AT_THE_TOP)}
    properties, required = dict(_map(schema.get("properties"))), _names(schema.get("required"))
    resolved = {} if resolved is None else resolved  # each reference once, or a short schema could take for ever
    parts = [_flattened(part, root, resolved) for part in _schemas(schema.get("allOf"))]
    if isinstance(reference := schema.get("$ref"), str):
        if reference not in resolved:
            resolved[reference] = {"properties": {}}  # for a reference to itself
            resolved[reference] = _flattened(_resolve(reference, root), root, resolved)
        parts.insert(0, resolved[reference])
    for part in parts:
        for name, value in part["properties"].items():
            properties[name] = _map(value) | _map(properties.get(name))
        required += part.get("required", [])
        result = {key: part[key] for key in ("description", "additionalProperties") if key in part} | result
    for key in ("anyOf", "oneOf"):
        objects = [part for part in _schemas(schema.get(key)) if "object" in (_types(part, root) or {"object"})]
        if not (branches := [_flattened(part, root, resolved) for part in objects]):
            continue
        for name in dict.fromkeys(name for branch in branches for name in branch["properties"]):
            values = [_map(branch["properties"][name]) for branch in branches if name in branch["properties"]]
            forms = _distinct(form for value in values for form in _alternatives(value))
            properties.setdefault(name, forms[0] if len(forms) == 1 else {"anyOf": forms})
        needs = [branch.get("required", []) for branch in branches]
        required += [name for name in needs[0] if all(name in need for need in needs)]
        if len(branches) > 1:
            _add_note(result, f"Give the parameters of one of these forms: {'; '.join(map(_summary, branches))}.")
    result |= {"type": "object", "properties": properties}
    if required:
        result["required"] = _distinct(required)
    return result


def _alternatives(schema: Schema) -> list[Any]:
    return (schema.keys() == {"anyOf"} and _list(schema["anyOf"])) or [schema]


def _summary(branch: Schema) -> str:
    required = branch.get("required", [])

    def describe(name: str) -> str:
        value = _map(branch["properties"].get(name))
        choices = [value["const"]] if "const" in value else _list(value.get("enum"))
        fixed = f"={json.dumps(choices[0])}" if len(choices) == 1 else ""
        return name + fixed + ("" if name in required else " (optional)")

    return ", ".join(map(describe, dict.fromkeys([*required, *branch["properties"]]))) or "none"


def _normalised(schema: Schema) -> Schema:
    """In the spelling of JSON Schema 2020-12, with the keywords that providers insist on."""
    result = {key: value for key, value in schema.items() if value is not None or key in ("default", "const")}
    if isinstance(result.get("items"), list):
        result["prefixItems"], result["items"] = result["items"], _map(result.pop("additionalItems", None))
    for key in result.keys() & _MAPS_OF_SCHEMAS:
        members = _map(result[key]).items()
        result[key] = {name: _normalised(_map(value)) for name, value in members if value is not False}
    for key in result.keys() & {*_COMBINATORS, "prefixItems"}:
        if members := [_normalised(_map(value)) for value in _list(result[key]) if value is not False]:
            result[key] = members
        else:
            del result[key]
    for key in result.keys() & _SINGLE_SCHEMAS:
        if not isinstance(result[key], bool):
            result[key] = _normalised(_map(result[key]))
    _normalise_constraints(result)
    return result


def _normalise_constraints(result: Schema) -> None:
    if "type" in result:
        if types := _declared_types(result):
            result["type"] = types if isinstance(result["type"], list) else types[0]
        else:
            del result["type"]
        if "array" in types:
            result.setdefault("items", {})
    if "required" in result:
        required: object = result["required"]
        if required == [] or _names(required):
            result["required"] = _distinct(_names(required))
        else:
            del result["required"]
    for name in result.get("required", ()) if "properties" in result else ():
        result["properties"].setdefault(name, {})
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(result.get(exclusive), bool) and result.pop(exclusive) and bound in result:
            result[exclusive] = result.pop(bound)
    if result.get("enum") == []:
        del result["enum"]
    if "pattern" in result and not _is_portable_pattern(result["pattern"]):
        _add_note(result, f"Must match {result.pop('pattern')}")


def _is_portable_pattern(pattern: Any) -> bool:
    """OpenAI checks a pattern with Python's `re`, which lacks Unicode properties and ECMAScript's named groups."""
    try:
        re.compile(pattern)
    except (re.error, TypeError, OverflowError):
        return False
    return True


def _has_open_object(schema: Schema, *, is_top: bool = False) -> bool:
    if "allOf" in schema and len(_list(schema["allOf"])) > 1:
        return True
    is_open = (is_top or "object" in _declared_types(schema)) and schema.get("additionalProperties") is not False
    lists_all = (is_top or schema.get("properties")) and not schema.keys() & {*_COMBINATORS, "patternProperties"}
    if is_open and not lists_all:
        return True
    return any(map(_has_open_object, _children(schema)))


def _children(schema: Schema) -> Iterator[Schema]:
    for key in _MAPS_OF_SCHEMAS:
        yield from _schemas([*_map(schema.get(key)).values()])
    for key in (*_COMBINATORS, "prefixItems"):
        yield from _schemas(schema.get(key))
    yield from _schemas([schema.get(key) for key in _SINGLE_SCHEMAS])


def _fitted(value: Any, schema: Schema, root: Schema) -> Any:
    """Without the nulls that stand for an omitted parameter, and with objects and arrays that came as text parsed."""
    types = _types(schema, root)
    if isinstance(value, str) and "string" not in types and types & {"object", "array"}:
        with suppress(ValueError):
            data: object = json.loads(value)
            if ("object" in types and isinstance(data, dict)) or ("array" in types and isinstance(data, list)):
                value = cast(Any, data)
    if isinstance(value, list):
        return [_fitted(item, _map(schema.get("items")), root) for item in cast("list[Any]", value)]
    if not isinstance(value, dict):
        return value
    flat, result = _flattened(schema, root), Schema()
    for name, item in cast(Schema, value).items():
        own = _map(flat["properties"].get(name))
        if item is None and name not in flat.get("required", ()) and "null" not in (_types(own, root) or {"null"}):
            continue
        result[name] = _fitted(item, own, root) if own else item
    return result


def _types(schema: Schema, root: Schema, seen: set[str] | None = None) -> set[str]:
    """The types that `schema` allows. Empty if it does not say."""
    types, seen = set(_declared_types(schema)), set[str]() if seen is None else seen
    if not types and isinstance(reference := schema.get("$ref"), str) and reference not in seen:
        seen.add(reference)
        types = _types(_resolve(reference, root), root, seen)
    if not types:
        branches = [_types(part, root, seen) for key in ("anyOf", "oneOf") for part in _schemas(schema.get(key))]
        types = set[str]().union(*branches) if all(branches) else set[str]()
    return types | {"null"} if types and schema.get("nullable") else types


def _declared_types(schema: Schema) -> list[str]:
    names = _names(schema.get("type")) or _names([schema.get("type")])
    return _distinct(_TYPES[name.lower()] for name in names if name.lower() in _TYPES)


def _is_valid(arguments: Schema, schema: Schema) -> bool:
    from jsonschema import Draft202012Validator
    from referencing import Registry

    validator: Any = Draft202012Validator(schema, registry=Registry())  # an empty registry fetches nothing
    try:
        return validator.is_valid(arguments)
    except Exception:  # a malformed schema raises errors of any class
        return False


def _resolve(reference: str, root: Schema) -> Schema:
    """What a local reference points to, or else the schema that allows anything."""
    start, *steps = reference.split("/")
    found = root if start == "#" else {}
    for step in steps:
        found = _map(found.get(step.replace("~1", "/").replace("~0", "~")))
    return found


def _add_note(schema: Schema, note: str) -> None:
    schema["description"] = f"{schema.get('description') or ''} {note}".lstrip()


def _distinct(values: Iterable[Any]) -> list[Any]:
    return list({json.dumps(value, sort_keys=True, default=str): value for value in values}.values())


def _map(value: object) -> Schema:
    return cast(Schema, value) if isinstance(value, dict) else {}


def _list(value: object) -> list[Any]:
    return cast("list[Any]", value) if isinstance(value, list) else []


def _schemas(value: object) -> list[Schema]:
    return [cast(Schema, item) for item in _list(value) if isinstance(item, dict)]


def _names(value: object) -> list[str]:
    return [item for item in _list(value) if isinstance(item, str)]
