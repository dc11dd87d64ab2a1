"""Checks a tool call's arguments against the tool's JSON Schema. jsonschema is slow to import, so import this late."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from functools import cache, partial
from itertools import islice
from typing import Any, cast
from uuid import UUID

import regex
from jsonschema import Draft202012Validator, FormatChecker, exceptions, validators
from jsonschema import ValidationError as SchemaViolation
from pydantic import TypeAdapter, ValidationError
from pydantic_ai import ModelRetry
from referencing import Registry

_MAX_VIOLATIONS = 10
_MATCH_TIMEOUT = 0.25  # seconds, since a pattern that backtracks would block the event loop
_FORMATS = {"date": date, "date-time": datetime, "time": time, "duration": timedelta, "uuid": UUID}


def schema_violations(arguments: Mapping[str, Any], schema: Mapping[str, Any], *, formats: bool = False) -> list[str]:
    """The first ways in which the arguments break the schema. `formats` also checks dates, times and UUIDs."""
    checker = _format_checker() if formats else None
    validator = _ArgumentValidator(schema, registry=Registry[Any](), format_checker=checker)  # downloads no `$ref`
    try:
        return [_describe_violation(error) for error in islice(validator.iter_errors(arguments), _MAX_VIOLATIONS)]
    except Exception as error:  # a server's schema may be wrong in any way
        return [f"The tool's schema cannot be applied to them ({type(error).__name__})"]


def invalid_arguments(violations: Sequence[str]) -> ModelRetry:
    """The error that asks the model to correct its call."""
    return ModelRetry("\n- ".join(["The arguments are not valid:", *violations]))


@cache
def _format_checker() -> FormatChecker:
    """Accepts whatever pydantic reads as a value of the format."""
    checker = FormatChecker(formats=())
    for name, kind in _FORMATS.items():
        checker.checks(name, ValidationError)(partial(_parses_as, TypeAdapter[Any](kind)))
    return checker


def _parses_as(adapter: TypeAdapter[Any], value: object) -> bool:
    return not isinstance(value, str) or adapter.validate_python(value) is not None


def _describe_violation(error: Any) -> str:
    error = cast(Any, exceptions).best_match([error])
    where = ".".join(map(str, error.absolute_path))
    return f"{where}: {error.message[:300]}" if where else error.message[:300]


def _search(pattern: str, text: str) -> bool | None:
    """None if the pattern cannot be evaluated here. The tool still checks the value."""
    try:
        return regex.search(pattern, text, timeout=_MATCH_TIMEOUT) is not None
    except (regex.error, TimeoutError):
        return None


def _check_pattern(_: Any, pattern: str, instance: object, schema: dict[str, Any]) -> Iterator[SchemaViolation]:
    if isinstance(instance, str) and _search(pattern, instance) is False:
        yield SchemaViolation(f"{instance!r} does not match {pattern!r}")


def _check_pattern_properties(
    validator: Any, patterns: dict[str, Any], instance: Any, _: object
) -> Iterator[SchemaViolation]:
    if validator.is_type(instance, "object"):
        for pattern, subschema in patterns.items():
            for name in instance:
                if _search(pattern, name):
                    yield from validator.descend(instance[name], subschema, path=name, schema_path=pattern)


def _remaining_properties_check(keyword: str) -> Any:
    """The library's check, given the properties that match a pattern by name so that it evaluates no pattern."""

    def check(validator: Any, subschema: object, instance: Any, schema: dict[str, Any]) -> Iterator[SchemaViolation]:
        if "patternProperties" in schema and validator.is_type(instance, "object"):
            schema = dict(schema)
            patterns = schema.pop("patternProperties")
            matched = [name for name in instance if any(_search(each, name) is not False for each in patterns)]
            schema["properties"] = dict.fromkeys(matched, True) | schema.get("properties", {})
        return cast(Any, Draft202012Validator).VALIDATORS[keyword](validator, subschema, instance, schema)

    return check


# Patterns are evaluated with `regex`, because they may have classes such as `\p{L}`, which `re` lacks.
_ArgumentValidator: Any = cast(Any, validators).extend(
    Draft202012Validator,
    {"pattern": _check_pattern, "patternProperties": _check_pattern_properties}
    | {keyword: _remaining_properties_check(keyword) for keyword in ("additionalProperties", "unevaluatedProperties")},
)
