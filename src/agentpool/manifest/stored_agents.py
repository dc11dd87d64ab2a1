"""The definition of an agent that a caller stores, and the manifest's settings for such agents.

A definition cannot name code, a command or a variable, and its text is never expanded.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from agentpool.manifest.models import ModelConfig
from agentpool.manifest.nodes import UsageLimitsConfig
from agentpool.manifest.responses import InlineSchemaConfig, ResponseConfig, ResponseFieldConfig
from agentpool.manifest.tools import McpServerConfig, ToolConfig, ToolName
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
    documented_pattern,
)
from agentpool.manifest.values import (
    Config,
    Duration,
    PermissionLevel,
    Url,
    reference_to,
    validated_by,
)

AgentStatus = Literal["draft", "active", "paused"]
FieldType = Literal["number", "integer", "boolean", "text"]

_TYPES = {"number": "float", "integer": "int", "boolean": "bool", "text": "str"}
_METRIC_DESCRIPTION = "Give null if you could not find out. Never guess."


def _check_no_variables(url: str) -> None:
    if "${" in url:
        raise ValueError("must be the URL itself; a stored agent cannot use variables")


def _check_not_blank(text: str) -> None:
    if not text.strip():
        raise ValueError("must not be empty")


Webhook = Annotated[Url, Field(max_length=2000), validated_by(_check_no_variables)]
FieldName = Annotated[
    str, *documented_pattern(r"^[A-Za-z][A-Za-z0-9_]{0,63}$", "a letter, then up to 63 letters, digits and `_`")
]
PromptText = Annotated[str, Field(max_length=50_000), validated_by(_check_not_blank)]


VariantRef = Annotated[str, reference_to("model variant", lambda scope: scope.variants)]


class CatalogueConfig(Config):
    """The tools that stored agents choose from."""

    tools: tuple[ToolConfig, ...] = Field(default=(), description="Functions and toolsets, as an agent lists them.")
    mcp_servers: tuple[McpServerConfig, ...] = Field(default=(), description="MCP servers, as an agent lists them.")
    from_agents: bool = Field(default=True, description="Also hold the tools of the manifest's agents.")
    model_levels: dict[VariantRef, PermissionLevel] = Field(
        default={}, description="The least level that may choose each of these model variants. Default: basic."
    )
    search_above: PositiveInt = Field(default=40, description="An agent with more tools finds them by search.")


class StoredAgentsConfig(Config):
    """Limits on the agents that callers store."""

    permission_level: PermissionLevel = Field(default="standard", description="The least level that may store one.")
    models: tuple[VariantRef, ...] | None = Field(
        default=None, min_length=1, description="The variants that they may use, their default first. Default: all."
    )
    max_per_workspace: NonNegativeInt = Field(default=100, description="How many there may be. 0 turns them off.")
    min_interval: Duration = Field(default=60, description="The least time between two ticks of a schedule.")
    usage_limits: UsageLimitsConfig = Field(default_factory=UsageLimitsConfig, description="Limits for each run.")


class BuilderConfig(Config):
    """The model that drafts an agent from a description."""

    model: ModelConfig | None = Field(default=None, description="Default: the default model of stored agents.")


class Schedule(Config):
    """When the agent runs automatically, while it is active."""

    cron: Cron = Field(description=SCHEDULE_FORMS)
    timezone: TimeZone = Field(default="UTC", description="Such as Europe/Oslo.")
    prompt: PromptText = Field(description="The input of each run.")
    skip_missed: bool = Field(default=False, description="Do not make up for ticks that passed while no daemon ran.")
    overlap: Overlap = Field(default="skip", description="How to treat a tick while the last run is unfinished.")

    @model_validator(mode="after")
    def _check_timezones(self) -> Self:
        check_one_timezone(self.cron, self.timezone)
        return self


class Channel(Config):
    """A webhook that receives notifications."""

    webhook: Webhook | None = Field(
        default=None, repr=False, description="Never shown again. Leave it out to keep the one that is stored."
    )
    format: Format = Field(default="json", description="The format of the messages.")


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
    schedule: Schedule | None = Field(default=None, description="When it runs automatically.")
    alert: Alert | None = Field(default=None, description="When a triggered run's answer sends a message.")
    notify: Channel | None = Field(default=None, description="Notified when a scheduled run waits for a person.")

    def channels(self) -> Iterator[tuple[str, Channel]]:
        """The alert and notify channels that are set, each with its field's name."""
        return ((key, channel) for key in ("alert", "notify") if (channel := getattr(self, key)))

    def with_webhooks(self, webhooks: dict[str, str | None]) -> AgentDefinition:
        """A copy whose channels have these webhook URLs, given by field name."""
        channels = {key: channel.model_copy(update={"webhook": webhooks.get(key)}) for key, channel in self.channels()}
        return self.model_copy(update=channels)

    @property
    def missing(self) -> list[str]:
        """The fields that must be set before a draft can be activated."""
        return [f"{key}.webhook" for key, channel in self.channels() if not channel.webhook]

    @property
    def schedule_label(self) -> str | None:
        return trigger.label if (trigger := self.trigger) else None

    @property
    def response(self) -> ResponseConfig | None:
        """The answer's schema. The metric is nullable, so that a model need not invent a value."""
        metric = self.alert and self.alert.metric
        types = self.output or ({"summary": "text", metric: "number"} if metric else {})
        fields = {
            name: ResponseFieldConfig(type=f"{_TYPES[kind]} | None", description=_METRIC_DESCRIPTION)
            if name == metric
            else ResponseFieldConfig(type=_TYPES[kind])
            for name, kind in types.items()
        }
        return ResponseConfig(response_schema=InlineSchemaConfig(fields=fields)) if fields else None

    @property
    def trigger(self) -> TimeTriggerConfig | None:
        """The schedule as a time trigger."""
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
    def alert_config(self) -> AlertConfig | None:
        """The alert as an `AlertConfig`. None until it has a webhook."""
        return AlertConfig(**self.alert.model_dump()) if self.alert and self.alert.webhook else None
