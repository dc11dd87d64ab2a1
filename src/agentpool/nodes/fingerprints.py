"""Hashes of plans and connections. A paused run stores its hash, so later releases must compute the same value."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, Field, fields, is_dataclass
from typing import Any, cast

from pydantic import BaseModel


def fingerprint(value: object) -> str:
    return hashlib.sha256(ascii(_canonical(value)).encode()).hexdigest()


def _canonical(value: object) -> object:
    """Omits fields at their defaults, so that a release can add one, and cosmetic fields, which have `repr=False`."""
    if isinstance(value, BaseModel):
        return _canonical({name: part for name, part in value if name == "type" or _is_set(value, name)})
    if is_dataclass(value):
        parts = ((field, getattr(value, field.name)) for field in fields(value) if field.repr)
        return _canonical({field.name: part for field, part in parts if part != _default_of(field)})
    if isinstance(value, Mapping):
        return sorted((name, _canonical(part)) for name, part in cast("Mapping[str, object]", value).items())
    if isinstance(value, list | tuple):
        return [_canonical(part) for part in cast("Sequence[object]", value)]
    return value


def _is_set(model: BaseModel, name: str) -> bool:
    return getattr(model, name) != type(model).model_fields[name].get_default(call_default_factory=True)


def _default_of(field: Field[Any]) -> object:
    return field.default if field.default_factory is MISSING else field.default_factory()
