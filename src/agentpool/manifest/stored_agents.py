"""An agent as a caller defines it. Nothing here can name code, a command or a variable, and no text is expanded."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from agentpool.manifest.responses import InlineSchemaConfig, ResponseConfig, ResponseFieldConfig
from agentpool.manifest.tools import ToolName
from agentpool.manifest.triggers import (
    SCHEDULE_FORMS,
    AlertConfig,
    ChannelConfig,
    Cron,
    Format,
    Name,
    Operator,
    Overlap,
    TimeTriggerConfig,
    TimeZone,
    check_one_timezone,
)
from agentpool.manifest.values import Config, Duration, Url, checked

AgentStatus = Literal["draft", "active", "paused"]
FieldType = Literal["number", "integer", "boolean", "text"]

_TYPES = {"number": "float", "integer": "int", "boolean": "bool", "text": "str"}
_UNKNOWN = "Give null if you could not find out. Never guess."


def _check_literal(url: str) -> None:
    if "${" in url:
        raise ValueError("must be the URL itself; a stored agent cannot use variables")


def _check_said(text: str) -> None:
    if not text.strip():
        raise ValueError("must not be empty")


Webhook = Annotated[Url, Field(max_length=2000), checked(_check_literal)]
FieldName = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_]{0,63}$")]
Prose = Annotated[str, Field(max_length=50_000), checked(_check_said)]


class Schedule(Config):
    """When the agent runs unasked, while it is active."""

    cron: Cron = Field(description=SCHEDULE_FORMS)
    timezone: TimeZone = Field(default="UTC", description="Such as Europe/Oslo.")
    prompt: Prose = Field(description="The input of each run.")
    skip_missed: bool = Field(default=False, description="Do not make up for ticks that passed while no daemon ran.")
    overlap: Overlap = Field(default="skip", description="What becomes of a tick while the last run is unfinished.")

    @model_validator(mode="after")
    def _has_one_timezone(self) -> Self:
        check_one_timezone(self.cron, self.timezone)
        return self


class Channel(Config):
    """A webhook that takes messages for people."""

    webhook: Webhook | None = Field(
        default=None, repr=False, description="Never shown again. Leave it out to keep the one that is stored."
    )
    format: Format = Field(default="json", description="Whose kind of webhook it is.")


class Alert(Channel):
    """A check on the answer of each triggered run."""

    metric: FieldName = Field(description="A numeric field of the answer.")
    operator: Operator = Field(description="How the metric is compared with the threshold.")
    threshold: float = Field(description="What the metric is compared with.")
    cooldown: Duration = Field(default=900, description="How long the alert is silent after a message.")


class AgentDefinition(Config):
    """A stored agent."""

    name: Name = Field(description="Unique in the workspace.")
    status: AgentStatus = Field(default="active", description="Only an active agent runs on its schedule.")
    display_name: str | None = Field(default=None, max_length=200, description="The name that people see.")
    description: str | None = Field(default=None, max_length=2000, description="What it is for.")
    system_prompt: str = Field(default="", max_length=50_000, description="Its instructions.")
    model: str | None = Field(default=None, max_length=200, description="One of the manifest's model variants.")
    tools: tuple[ToolName, ...] = Field(default=(), max_length=1000, description="Names from the catalogue.")
    output: dict[FieldName, FieldType] = Field(
        default={}, max_length=50, description="The answer's fields. Default: text, or an alert's metric and a summary."
    )
    schedule: Schedule | None = Field(default=None, description="When it runs unasked.")
    alert: Alert | None = Field(default=None, description="When a triggered run's answer sends a message.")
    notify: Channel | None = Field(default=None, description="Told when a scheduled run waits for a person.")

    def channels(self) -> Iterator[tuple[str, Channel]]:
        """Each under its field's name."""
        return ((key, channel) for key in ("alert", "notify") if (channel := getattr(self, key)))

    def with_webhooks(self, webhooks: dict[str, str | None]) -> AgentDefinition:
        """With these in place of its own, by the names of their fields."""
        channels = {key: channel.model_copy(update={"webhook": webhooks.get(key)}) for key, channel in self.channels()}
        return self.model_copy(update=channels)

    @property
    def missing(self) -> list[str]:
        """The fields that must be given before it can leave the draft."""
        return [f"{key}.webhook" for key, channel in self.channels() if not channel.webhook]

    @property
    def schedule_label(self) -> str | None:
        return trigger.label if (trigger := self.trigger) else None

    @property
    def response(self) -> ResponseConfig | None:
        """The shape of its answer. The metric may be null, so that a model need not invent one."""
        metric = self.alert and self.alert.metric
        types = self.output or ({"summary": "text", metric: "number"} if metric else {})
        fields = {
            name: ResponseFieldConfig(type=f"{_TYPES[kind]} | None", description=_UNKNOWN)
            if name == metric
            else ResponseFieldConfig(type=_TYPES[kind])
            for name, kind in types.items()
        }
        return ResponseConfig(response_schema=InlineSchemaConfig(fields=fields)) if fields else None

    @property
    def trigger(self) -> TimeTriggerConfig | None:
        if (schedule := self.schedule) is None:
            return None
        notify = self.notify
        return TimeTriggerConfig(
            schedule=schedule.cron,
            enabled=self.status != "draft",
            notify=ChannelConfig(webhook=notify.webhook, format=notify.format) if notify and notify.webhook else None,
            **schedule.model_dump(exclude={"cron"}),
        )

    @property
    def check(self) -> AlertConfig | None:
        """Its alert, once that has a webhook."""
        return AlertConfig(**self.alert.model_dump()) if self.alert and self.alert.webhook else None
