"""Renders Jinja2 templates in a sandbox. Only the owner's text is a template; users' and models' text is data."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from jinja2 import StrictUndefined, Template, Undefined, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from agentpool.errors import RunError
from agentpool.messages import as_text


class _Missing(StrictUndefined):
    """An undefined value, such as a step that has not run. It is false in a test, and otherwise an error."""

    def __bool__(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return False


class _Environment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja2 tries attributes first, which would make `output.items` a method of dict.
        return self.getitem(obj, attribute)


def _format_value(value: Any) -> Any:
    return value if isinstance(value, Undefined) or not isinstance(value, dict | list) else as_text(value)


_ENVIRONMENT = _Environment(undefined=_Missing, finalize=_format_value)


def render(template: str, variables: Mapping[str, Any]) -> str:
    """Raises `RunError` if the template cannot be rendered."""
    try:
        return _compiled(template).render(variables)
    except Exception as error:  # an expression can raise whatever Python can
        raise RunError(f"The template cannot be filled in: {error}", "misconfigured") from error


@lru_cache(maxsize=256)
def variables_in(template: str) -> frozenset[str]:
    return frozenset(meta.find_undeclared_variables(_ENVIRONMENT.parse(template)))


@lru_cache(maxsize=256)
def _compiled(template: str) -> Template:
    return _ENVIRONMENT.from_string(template)
