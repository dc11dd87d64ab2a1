"""The base class of the config models, their shared field types, and suggestions for misspelt names."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
)

from agentpool.budgets import PeriodBudget

PathT = TypeVar("PathT", str, Path)

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, None: 1}
_DURATION = r"^(\d+(?:\.\d+)?) ?(ms|s|m|h|d)?$"
_CENTURY = 36500 * _SECONDS["d"]
_MAX_CEL_LENGTH = 2000  # a far longer chain overflows the parser's stack, which ends the process


class Config(BaseModel):
    """A frozen manifest model that rejects unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, validate_by_name=True, defer_build=True)


@dataclass(frozen=True, slots=True)
class ValidationScope:
    """The names that a manifest declares. Passed as pydantic's context, so that fields can check references."""

    folder: Path
    nodes: Collection[str]
    prompts: Collection[str]
    variants: Collection[str]
    bases: Collection[str]
    unexpanded: Collection[str]
    """Strings that still contain an unset variable, and so cannot be checked."""


def closest_match(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` is most likely a misspelling of, if any."""
    by_folded = {choice.lower(): choice for choice in choices}
    return next((by_folded[near] for near in get_close_matches(word[:100].lower(), by_folded, n=1, cutoff=0.7)), None)


def suggest(word: str, choices: Iterable[str]) -> str:
    """Advice for an unknown name: the closest choice, or else the list of choices."""
    names = list(choices)
    if meant := closest_match(word, names):
        return f"did you mean '{meant}'?"
    return f"choose from {', '.join(names)}" if names else "none is defined"


def validated_by(check: Callable[[str], object]) -> AfterValidator:
    """A validator that runs `check` on a string, unless the string contains an unset variable."""

    def validate(text: str, info: ValidationInfo) -> str:
        if isinstance(info.context, ValidationScope) and text in info.context.unexpanded:
            return text
        try:
            check(text)
        except RecursionError:
            raise ValueError("is nested too deeply; simplify it") from None
        return text

    return AfterValidator(validate)


def must_match(pattern: str, problem: str, flags: int = 0) -> AfterValidator:
    """A validator that requires a string to match a pattern. In the message `problem`, `{}` stands for the string."""

    def check(text: str) -> None:
        if not re.fullmatch(pattern, text, flags):
            raise ValueError(problem.format(text))

    return validated_by(check)


def resolved_by(resolve: Callable[[PathT, Path], PathT]) -> AfterValidator:
    """A validator that calls `resolve` with a path and the manifest's folder, unless the path has an unset variable."""

    def validate(path: PathT, info: ValidationInfo) -> PathT:
        scope = info.context
        if not isinstance(scope, ValidationScope) or Path(path) in map(Path, scope.unexpanded):
            return path
        return resolve(path, scope.folder)

    return AfterValidator(validate)


def reference_to(kind: str, names: Callable[[ValidationScope], Collection[str]]) -> AfterValidator:
    """A validator that requires a name to be among those that the manifest declares."""

    def validate(name: str, info: ValidationInfo) -> str:
        scope = info.context
        if isinstance(scope, ValidationScope) and name not in names(scope) and name not in scope.unexpanded:
            raise ValueError(f"no {kind} is named '{name}'; {suggest(name, names(scope))}")
        return name

    return AfterValidator(validate)


def union_error(what: str) -> WrapValidator:
    """A validator that gives one error for a union, where pydantic would give one for each member."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"must be {what}") from None

    return WrapValidator(validate)


def _parse_duration(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if match := re.match(_DURATION, value.strip()):
        return float(match[1]) * _SECONDS[match[2]]
    raise ValueError("must be a number of seconds, or a duration such as 500ms, 30s, 5m, 2h or 7d")


def _check_import_path(text: str) -> None:
    parts = text.replace(":", ".", 1).split(".")
    if len(parts) < 2 or not all(part.isidentifier() for part in parts):
        raise ValueError(f"'{text}' is not an import path; write module.name or package.module:name")


def _check_url(text: str, schemes: Collection[str] = ("http", "https")) -> None:
    try:
        url = urlsplit(text)
        valid = url.scheme in schemes and bool(url.hostname) and url.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ValueError("must be a URL such as https://example.com/path")


def _check_regex(text: str) -> None:
    try:
        re.compile(text)
    except (re.error, OverflowError) as error:
        raise ValueError(f"is not a regular expression: {error}") from None


def check_template(text: str) -> None:
    """Raise `ValueError` unless the text is a valid Jinja2 template."""
    import jinja2

    try:
        jinja2.Environment().compile(text)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"is not a Jinja2 template: {error.message} (its line {error.lineno})") from None
    except SyntaxError as error:
        raise ValueError(f"is not a Jinja2 template: {error.msg}") from None


def check_cel(text: str, example: str = "output.ok && output.score > 3") -> Any:
    """Compile a CEL expression, or raise `ValueError`."""
    if len(text) > _MAX_CEL_LENGTH:
        raise ValueError(f"a CEL expression may have {_MAX_CEL_LENGTH} characters; split it, or move it into Python")
    import cel

    try:
        return cel.compile(text)
    except ValueError as error:
        found = re.search(r"ERROR: <input>:\d+:(\d+)", str(error))
        where = f" (near its character {found[1]})" if found else ""
        raise ValueError(f"is not a CEL expression{where}; one looks like: {example}") from None


Duration = Annotated[
    float,
    Field(ge=0, le=_CENTURY),
    BeforeValidator(_parse_duration),
    WithJsonSchema({"type": ["number", "string"], "minimum": 0, "pattern": _DURATION}),
]
"""Seconds."""
Timeout = Annotated[Duration, Field(gt=0)]
Size = Annotated[ByteSize, Field(gt=0), union_error("a size above zero, such as 100kB or 32MiB")]
Text = Annotated[str, Field(min_length=1)]
ImportPath = Annotated[str, validated_by(_check_import_path)]
Url = Annotated[str, validated_by(_check_url)]
SocketUrl = Annotated[str, validated_by(lambda text: _check_url(text, ("http", "https", "ws", "wss")))]
Regex = Annotated[str, validated_by(_check_regex)]
Template = Annotated[str, validated_by(check_template)]
Cel = Annotated[str, validated_by(check_cel)]
NodeRef = Annotated[str, reference_to("agent, team or graph", lambda scope: scope.nodes)]

Category = Literal["read_only", "write", "external", "admin"]
"""The kind of side effect that a tool has."""

PermissionLevel = Literal["basic", "standard", "admin"]
"""From the lowest to the highest."""

LEVEL_DESCRIPTION = "The least level that a caller needs. Default: basic to read, admin for that category, or standard."

BudgetText = Annotated[str, validated_by(PeriodBudget.parse)]
