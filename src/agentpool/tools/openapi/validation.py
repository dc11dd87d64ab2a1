r"""Checks arguments against a schema. Its patterns may have classes such as `\p{L}`, which `re` lacks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, cast

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

_KEYWORDS: dict[str, Any] = cast(Any, Draft202012Validator).VALIDATORS
_MATCH_TIMEOUT = 0.25  # seconds, since a pattern that backtracks would stop the event loop


def validator_for(schema: dict[str, Any]) -> Any:
    """One that downloads nothing."""
    return _ArgumentValidator(schema, registry=Registry[Any]())


def _matches(pattern: str, text: str) -> bool | None:
    """None for a pattern that cannot be evaluated here. The API still checks it."""
    try:
        return regex.search(pattern, text, timeout=_MATCH_TIMEOUT) is not None
    except (regex.error, TimeoutError):
        return None


def _pattern(_: Any, pattern: str, instance: object, schema: dict[str, Any]) -> Iterator[ValidationError]:
    if isinstance(instance, str) and _matches(pattern, instance) is False:
        yield ValidationError(f"{instance!r} does not match {pattern!r}")


def _pattern_properties(
    validator: Any, patterns: dict[str, Any], instance: Any, _: object
) -> Iterator[ValidationError]:
    if validator.is_type(instance, "object"):
        for pattern, shape in patterns.items():
            for name in instance:
                if _matches(pattern, name):
                    yield from validator.descend(instance[name], shape, path=name, schema_path=pattern)


def _for_other_properties(keyword: str) -> Any:
    """The library's own check, with the properties that patterns match listed by name."""

    def check(validator: Any, shape: object, instance: Any, schema: dict[str, Any]) -> Iterator[ValidationError]:
        if "patternProperties" in schema and validator.is_type(instance, "object"):
            schema = dict(schema)
            patterns = schema.pop("patternProperties")
            matched = [name for name in instance if any(_matches(each, name) is not False for each in patterns)]
            schema["properties"] = dict.fromkeys(matched, True) | schema.get("properties", {})
        return _KEYWORDS[keyword](validator, shape, instance, schema)

    return check


_ArgumentValidator: Any = cast(Any, validators).extend(
    Draft202012Validator,
    {"pattern": _pattern, "patternProperties": _pattern_properties}
    | {keyword: _for_other_properties(keyword) for keyword in ("additionalProperties", "unevaluatedProperties")},
)
