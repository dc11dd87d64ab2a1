"""Conditions on the edges of a graph and on connections."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from agentpool.manifest.values import Cel, Config, Duration, ImportPath, Template, Text

_KIND = "The kind of condition."


class CelCondition(Config):
    """Holds when a CEL expression is true. A condition written as text is one of these."""

    type: Literal["cel"] = Field(default="cel", description=_KIND)
    expression: Cel = Field(description="It sees input, output and steps.")


class MatchCondition(Config):
    """Holds when a field of the output has a value."""

    type: Literal["match"] = Field(default="match", description=_KIND)
    field: Text = Field(description="A field of the output.")
    value: Any = Field(description="What it must equal.")


class WordMatchCondition(Config):
    """Holds when the output contains words."""

    type: Literal["word_match"] = Field(default="word_match", description=_KIND)
    words: tuple[Text, ...] = Field(min_length=1, description="The words to look for.")
    mode: Literal["any", "all"] = Field(default="any", description="How many of them must appear.")
    case_sensitive: bool = Field(default=False, description="Whether case matters.")


class MessageCountCondition(Config):
    """Holds once there have been so many messages."""

    type: Literal["message_count"] = Field(default="message_count", description=_KIND)
    max_messages: PositiveInt = Field(description="The count at which it holds.")
    count_mode: Literal["total", "per_agent"] = Field(default="total", description="Whose messages count.")


class TokenThresholdCondition(Config):
    """Holds once so many tokens are used."""

    type: Literal["token_threshold"] = Field(default="token_threshold", description=_KIND)
    max_tokens: PositiveInt = Field(description="The count at which it holds.")
    count_type: Literal["total", "prompt", "completion"] = Field(default="total", description="Which tokens count.")


class CostCondition(Config):
    """Holds once so much is spent."""

    type: Literal["cost", "cost_limit"] = Field(default="cost", description=_KIND)
    max_cost: NonNegativeFloat = Field(description="The cost at which it holds, in US dollars.")


class TimeCondition(Config):
    """Holds once so much time has passed."""

    type: Literal["time"] = Field(default="time", description=_KIND)
    duration: Duration = Field(description="The time after which it holds.")


class TemplateCondition(Config):
    """Holds when a Jinja2 template renders as true."""

    type: Literal["jinja2"] = Field(default="jinja2", description=_KIND)
    template: Template = Field(description="The template.")


class CallableCondition(Config):
    """Holds when a Python function says so."""

    type: Literal["callable"] = Field(default="callable", description=_KIND)
    predicate: ImportPath = Field(description="The function, as module.name or module:name.")


class CompoundCondition(Config):
    """Holds when all (`and`) or any (`or`) of its conditions do."""

    type: Literal["and", "or"] = Field(description=_KIND)
    conditions: tuple[Condition, ...] = Field(min_length=1, description="The conditions to combine.")


Condition = Annotated[
    CelCondition
    | MatchCondition
    | WordMatchCondition
    | MessageCountCondition
    | TokenThresholdCondition
    | CostCondition
    | TimeCondition
    | TemplateCondition
    | CallableCondition
    | CompoundCondition,
    Field(discriminator="type"),
]
