"""Fits a document to the config models, and puts what does not fit into a user's words."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from agentpool.errors import ManifestProblem
from agentpool.manifest.dialect import DialectRewriter
from agentpool.manifest.document import MAX_DEPTH, MAX_VALUES
from agentpool.manifest.root import Manifest
from agentpool.manifest.tree import DocumentItem, SourcePosition
from agentpool.manifest.unsupported import TOOLSETS, unsupported_key, unsupported_type
from agentpool.manifest.values import Config, nearest, suggest

_WORDING = {
    "bool": "must be true or false",
    "int": "must be a whole number",
    "float": "must be a number",
    "finite": "must be a number",
    "decimal": "must be a number",
    "string_too_short": "must not be empty",
    "too_short": "must not be empty",
    "string": "must be text; put it in quotes if it holds ': ' or starts with '{' or '['",
    "path": "must be a path",
    "tuple": "must be a list; write it in [brackets]",
    "list": "must be a list; write it in [brackets]",
    "dict": "must be a map of keys and values",
    "model": "must be a map of keys and values",
}


class _Fitter:
    """Walks a document and the models' annotations together, applying the dialect and removing unknown keys."""

    def __init__(self, document: DocumentItem, problems: list[ManifestProblem]) -> None:
        self._dialect = DialectRewriter(document, problems)
        self._problems = problems
        self._values = 0

    def fit(self, item: DocumentItem, annotation: Any, depth: int = 0) -> DocumentItem:
        self._values += 1
        if self._values > 2 * MAX_VALUES or depth > MAX_DEPTH:
            raise item.place.error("the manifest grows too large here; nest fewer model variants")
        kinds = list(_alternatives(annotation))
        if item.reported or kinds == [Any]:
            return item
        if isinstance(kinds[0], type) and issubclass(kinds[0], Config):
            return self._fit_config(item, kinds, depth)
        origin, arguments = get_origin(kinds[0]), get_args(kinds[0])
        if item.is_list and origin in (list, tuple):
            return item.holding([self.fit(element, arguments[0], depth + 1) for element in item.elements])
        if item.is_map and origin is dict:
            return item.holding({key: self.fit(entry, arguments[1], depth + 1) for key, entry in item.entries.items()})
        return _fit_scalar(item, kinds)

    def _fit_config(self, item: DocumentItem, union: list[type[Config]], depth: int) -> DocumentItem:
        item = self._dialect.rewrite(item, union[0])
        if item.reported or not item.is_map:
            return item
        model = union[0]
        if types := {name: member for member in union for name in _types(member)}:
            item = item.with_default("type", next(iter(types)))
            if (kind := item.get("type")).text not in types:
                self._refuse_type(kind, union[0], list(types))
                return item.silenced()
            model = types[kind.text]
        fields = _fields(model)
        entries: dict[str, DocumentItem] = {}
        for key, entry in item.entries.items():
            if key not in fields:
                entries |= self._refuse_key(model, key, item)
            elif entry.value is not None or fields[key] is Any or NoneType in get_args(fields[key]):
                entries[key] = self.fit(entry, fields[key], depth + 1)
        return item.holding(entries)

    def _refuse_type(self, kind: DocumentItem, family: type[Config], types: list[str]) -> None:
        name = kind.text or ""
        if problem := unsupported_type(family, kind, types):
            self._problems.append(problem)
        elif not kind.reported:
            self._problems.append(kind.place.problem(f"unknown type '{name}'; {suggest(name, types)}"))

    def _refuse_key(self, model: type[Config], key: str, item: DocumentItem) -> dict[str, DocumentItem]:
        """Report a key. If it is misspelt, return it under its likely name, so that it is not also reported missing."""
        entry = item.get(key)
        if problem := unsupported_key(model, key, entry):
            self._problems.append(problem)
            return {}
        if joined := re.match(r"([\w-]*)[:=\s]", key):
            # A value has run into its key. It may be a secret, so it is not shown.
            key = joined[1]
            self._problems.append(entry.start.problem(f"the key '{key}' needs ': ' between it and its value"))
            return {key: entry.holding("").silenced()} if key in _fields(model) else {}
        known = [*_fields(model), *(("graph", "INHERIT") if model is Manifest else ())]
        meant = nearest(key, _fields(model))
        what = f"the option '{key}' is not supported" if model in TOOLSETS and not meant else f"unknown key '{key}'"
        self._problems.append(entry.start.problem(f"{what}; {suggest(key, known)}"))
        return {meant: entry.silenced()} if meant and item.get(meant).value is None else {}


def _fit_scalar(item: DocumentItem, kinds: list[Any]) -> DocumentItem:
    takes_text = str in kinds
    if item.unexpanded and not takes_text and get_origin(kinds[0]) not in (list, tuple, dict):
        # Its value is unknown, so any valid one may stand in for it.
        return item.holding(get_args(kinds[0])[0] if get_origin(kinds[0]) is Literal else "1")
    if item.spelling is not None and takes_text and int not in kinds:
        return item.holding(item.spelling)
    if isinstance(item.value, bool) and bool not in kinds:
        return item.holding(item.spelling)  # or pydantic would take `true` for 1
    return item


def _alternatives(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) is Annotated:
        yield from _alternatives(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from _alternatives(member)
    elif annotation is not NoneType:
        yield annotation


@cache
def _fields(model: type[Config]) -> dict[str, Any]:
    """Annotations by the key that users write."""
    if not model.__pydantic_fields_complete__:
        model.model_rebuild()
    return {str(field.validation_alias or name): field.annotation for name, field in model.model_fields.items()}


def _types(model: type[Config]) -> tuple[str, ...]:
    return get_args(_fields(model).get("type"))


def normalise(document: DocumentItem, problems: list[ManifestProblem]) -> DocumentItem:
    """The document in the models' one form. What cannot be brought into it is added to `problems`."""
    return _Fitter(document, problems).fit(document, Manifest)


def explain(error: ValidationError, document: DocumentItem) -> list[ManifestProblem]:
    """One problem for each mistake, even for one in a variant or a response that many agents use."""
    problems: dict[tuple[SourcePosition, str], ManifestProblem] = {}
    for details in error.errors(include_url=False, include_input=False):
        if found := _follow(document, details):
            item, label = found
            if details["type"] == "too_short" and item.children():
                continue  # pydantic counts only the valid elements, and the others have errors of their own
            place, message = item.locate(()), _wording(details, item)
            problems.setdefault((place, message), place.problem(f"{label}: {message}"))
    return list(problems.values())


def _follow(item: DocumentItem, details: ErrorDetails) -> tuple[DocumentItem, str] | None:
    """The item that an error is about, and its name. None if its problem has been reported."""
    label, steps = "manifest", list(details["loc"])
    while steps and not item.reported:
        step = steps.pop(0)
        if (child := item.child(step)) is None:
            break
        item, label = child, f"{label}[{step}]" if isinstance(step, int) else step
        # pydantic names the member of a union that it chose; the document has no such level.
        if steps and steps[0] == item.get("type").text:
            steps.pop(0)
    return None if item.reported else (item, label)


def _wording(details: ErrorDetails, item: DocumentItem) -> str:
    kind, context = details["type"], details.get("ctx", {})
    if kind == "missing":
        return f"the key '{details['loc'][-1]}' is missing; add it"
    if kind == "value_error":
        return str(context["error"])
    if kind == "literal_error":
        choices = re.findall(r"'([^']*)'", context["expected"])
        meant = nearest(item.text or "", choices)
        return f"must be {context['expected']}" + (f"; did you mean '{meant}'?" if meant else "")
    if kind.startswith("union_tag"):
        return _WORDING["dict"]
    general = details["msg"].replace("Input should", "must", 1)
    return _WORDING.get(kind) or _WORDING.get(kind.partition("_")[0]) or general
