"""Config models for structured output, and the pydantic types built from them."""

from __future__ import annotations

import ast
from datetime import date, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self, Union, cast

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    TypeAdapter,
    ValidationError,
    create_model,
    model_validator,
)
from pydantic_core import SchemaError

from agentpool.manifest.imports import import_object
from agentpool.manifest.tools import ToolName
from agentpool.manifest.values import Config, ImportPath, Regex, suggest, union_error, validated_by

_TYPES: dict[str, Any] = {kind.__name__: kind for kind in (str, int, float, bool, list, dict, date, datetime, Any)}
_LIMITS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("ge", "le", "gt", "lt"), (int, float)),
    **dict.fromkeys(("min_length", "max_length"), (str, list, dict)),
    "pattern": (str,),
}


_MODEL_CONFIG = ConfigDict(regex_engine="python-re", serialize_by_alias=True, protected_namespaces=())


def _parse_type(source: str) -> Any:
    try:
        return _evaluate_type(ast.parse(source.strip(), mode="eval").body)
    except (SyntaxError, TypeError, MemoryError):
        raise ValueError(f"'{source}' is not a type; write one like str, list[int] or str | None") from None


def _evaluate_type(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=None):
            return type(None)
        case ast.Name(id=name):
            if name not in _TYPES:
                raise ValueError(f"'{name}' is not a type; {suggest(name, _TYPES)}")
            return _TYPES[name]
        case ast.BinOp(left=left, op=ast.BitOr(), right=right):
            return _evaluate_type(left) | _evaluate_type(right)
        case ast.Subscript(value=ast.Name(id="list"), slice=item):
            return _TYPES["list"][_evaluate_type(item)]
        case ast.Subscript(value=ast.Name(id="dict"), slice=ast.Tuple(elts=[ast.Name(id="str" | "int") as key, item])):
            return _TYPES["dict"][_evaluate_type(key), _evaluate_type(item)]
        case ast.Subscript(value=ast.Name(id="Optional"), slice=item):
            return _evaluate_type(item) | None
        case _:
            raise TypeError


Number = Annotated[int | float, union_error("a number")]
Choice = Annotated[str | int | float | bool, union_error("text, a number or a boolean")]


class ResponseFieldConfig(Config):
    """One field of a structured answer."""

    type: Annotated[str, validated_by(_parse_type)] = Field(description="Such as str, list[int] or str | None.")
    description: str | None = Field(default=None, description="Shown to the model.")
    default: Any = Field(default=None, description="The value when the model gives none.")
    optional: bool = Field(default=False, description="The model may leave the field out, or give null.")
    values: tuple[Choice, ...] | None = Field(default=None, min_length=1, description="The only values allowed.")
    ge: Number | None = Field(default=None, description="At least.")
    le: Number | None = Field(default=None, description="At most.")
    gt: Number | None = Field(default=None, description="More than.")
    lt: Number | None = Field(default=None, description="Less than.")
    min_length: NonNegativeInt | None = Field(default=None, description="The fewest characters or items.")
    max_length: NonNegativeInt | None = Field(default=None, description="The most characters or items.")
    pattern: Regex | None = Field(default=None, description="A regular expression that the text must match.")

    @property
    def annotation(self) -> Any:
        kind = _parse_type(self.type)
        if self.values:
            choices = cast(Any, Literal)[self.values]
            kind = cast(Any, Union)[tuple(_restrict_to_choices(member, choices) for member in _union_members(kind))]
        if limits := self.model_dump(include=set(_LIMITS), exclude_none=True):
            kind = cast(Any, Annotated)[kind, Field(**limits)]
        return kind | None if self.optional else kind

    @property
    def required(self) -> bool:
        return not self.optional and "default" not in self.model_fields_set

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        if "${" in self.type:
            return self
        kinds = {_origin(member) for member in _union_members(_parse_type(self.type))} - {type(None)}
        for limit, fitting in _LIMITS.items():
            if getattr(self, limit) is not None and not kinds <= set(fitting):
                raise ValueError(f"'{limit}' does not apply to {self.type}; remove it or change the type")
        try:
            adapter = TypeAdapter[Any](self.annotation, config=_MODEL_CONFIG)
            if self.default is not None:
                adapter.validate_python(self.default)
        except ValidationError:
            raise ValueError("the default does not fit the field's type and limits") from None
        except SchemaError:
            raise ValueError(f"the limits do not fit {self.type}") from None
        return self


def _union_members(kind: Any) -> tuple[Any, ...]:
    return kind.__args__ if _origin(kind) not in (list, dict) and hasattr(kind, "__args__") else (kind,)


def _origin(kind: Any) -> Any:
    return getattr(kind, "__origin__", kind)


def _restrict_to_choices(kind: Any, choices: Any) -> Any:
    """Restrict one member of a union to the allowed values. For a list, restrict its items."""
    if kind is type(None):
        return kind
    return _TYPES["list"][choices] if _origin(kind) is list else choices


class InlineSchemaConfig(Config):
    """An answer's fields, written in the manifest."""

    type: Literal["inline"] = Field(default="inline", description="The kind of schema.")
    description: str | None = Field(default=None, description="Shown to the model.")
    fields: dict[str, ResponseFieldConfig] = Field(min_length=1, description="The fields by name.")


class ImportedSchemaConfig(Config):
    """An answer's type, written in Python."""

    type: Literal["import"] = Field(default="import", description="The kind of schema.")
    import_path: ImportPath = Field(description="A pydantic model, dataclass or TypedDict.")


SchemaConfig = Annotated[InlineSchemaConfig | ImportedSchemaConfig, Field(discriminator="type")]


class ResponseConfig(Config):
    """The shape that an agent's answer must have."""

    name: str = Field(default="Response", description="The type's name. Default: its key in `responses`.")
    response_schema: SchemaConfig = Field(description="Inline fields, or a type to import.")
    description: str | None = Field(default=None, description="Shown to the model.")
    result_tool_name: ToolName | None = Field(default=None, description="The tool that the model answers through.")
    output_retries: NonNegativeInt | None = Field(default=None, description="Further tries after an invalid answer.")


def response_model(response: ResponseConfig, folder: Path) -> Any:
    """The Python type of an answer: a new pydantic model for inline fields, or else the imported type.

    Raises:
        ImportFailed: The type cannot be imported.
    """
    schema = response.response_schema
    if isinstance(schema, ImportedSchemaConfig):
        return import_object(schema.import_path, folder)
    fields: dict[str, Any] = {}
    for name, field in schema.fields.items():
        # pydantic reserves names such as `json` and `_id`, so those fields get an alias.
        alias = name if name.startswith("_") or hasattr(BaseModel, name) else None
        info = Field(default=... if field.required else field.default, description=field.description, alias=alias)
        fields[f"field_{name}" if alias else name] = (field.annotation, info)
    description = schema.description or response.description
    return create_model(response.name, __config__=_MODEL_CONFIG, __doc__=description, **fields)
