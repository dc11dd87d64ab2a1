"""What starts a node when no one is there, and who is told what comes of it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated, Literal, Self, TypeVar
from zoneinfo import ZoneInfo, available_timezones

from pydantic import AfterValidator, Field, NonNegativeInt, model_validator

from agentpool.manifest.cron import parse_schedule, split_timezone
from agentpool.manifest.values import Config, Duration, Template, Text, Url, checked, nearest

Operator = Literal["gt", "gte", "lt", "lte", "eq", "ne"]
Format = Literal["discord", "slack", "json"]
Overlap = Literal["skip", "queue", "allow"]

_OVERLAP = "While this trigger's last run is unfinished: skip the new one, queue it, or allow both."
SCHEDULE_FORMS = "Five cron fields, six with the second first, or a form such as `@daily` or `@every 15m`."
_ROLES = "The roles of its runs, such as `admin`. Default: none, since their input may be a stranger's text."


def cron_label(schedule: str) -> str:
    """A valid schedule in plain words, such as "Every 15th minute"."""
    return parse_schedule(schedule).label


def check_one_timezone(schedule: str, timezone: str) -> None:
    if (named := split_timezone(schedule)[0]) and timezone not in ("UTC", named):
        raise ValueError(f"the schedule names the time zone {named}, and `timezone` is {timezone}; keep one")


def _check_cron(schedule: str) -> None:
    from cronsim import CronSimError

    example = "write minute, hour, day, month and weekday, such as '*/15 * * * *'"
    if timezone := split_timezone(schedule)[0]:
        _check_timezone(timezone)
    try:
        first = next(parse_schedule(schedule).ticks("UTC", datetime.now(UTC)), None)
    except (CronSimError, ValueError) as error:
        reason = str(error).lower() if isinstance(error, CronSimError) else error
        raise ValueError(f"is not a cron schedule ({reason}); {example}") from None
    if first is None:
        raise ValueError(f"names a day that never comes; {example}")


def _check_timezone(name: str) -> None:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        meant = nearest(name, available_timezones())
        advice = f"did you mean '{meant}'?" if meant else "write one such as Europe/Oslo or UTC"
        raise ValueError(f"'{name}' is not a time zone; {advice}") from None


def _check_metric(metric: str) -> None:
    if not re.fullmatch(r"[\w-]+(\.[\w-]+)*", metric):
        raise ValueError("must name a field of the answer, such as error_rate or totals.errors")


Cron = Annotated[str, Field(max_length=200), checked(_check_cron)]
TimeZone = Annotated[str, checked(_check_timezone)]
Metric = Annotated[str, Field(max_length=200), checked(_check_metric)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}$")]


class ChannelConfig(Config):
    """A webhook that takes messages for people."""

    webhook: Url = Field(repr=False, description="Where messages are posted.")
    format: Format = Field(default="json", description="Whose kind of webhook it is.")


class AlertConfig(ChannelConfig):
    """Checks the answer of each triggered run, and sends a message if the condition holds."""

    name: Name | None = Field(default=None, description="Default: the metric, the operator and the threshold.")
    metric: Metric = Field(description="A numeric field of the structured answer. Dots lead into nested ones.")
    operator: Operator = Field(description="How the metric is compared with the threshold.")
    threshold: float = Field(description="What the metric is compared with.")
    cooldown: Duration = Field(default=900, description="How long the alert is silent after a message.")

    @property
    def id(self) -> str:
        return self.name or f"{self.metric}-{self.operator}-{self.threshold:.15g}"


class BaseTriggerConfig(Config):
    name: Name | None = Field(default=None, description="Default: its type. Two of one type need names.")
    enabled: bool = Field(default=True, description="With false, it never fires.")
    template: Template | None = Field(default=None, description="A Jinja2 template for the run's input.")
    notify: ChannelConfig | None = Field(default=None, description="Told when its run waits for a person.")


class TimeTriggerConfig(BaseTriggerConfig):
    """Starts a run at the times of a cron schedule."""

    type: Literal["time"] = Field(default="time", description="The kind of trigger.")
    schedule: Cron = Field(description=SCHEDULE_FORMS)
    timezone: TimeZone = Field(default="UTC", description="The schedule's time zone, such as Europe/Oslo.")
    prompt: Text = Field(description="The run's input.")
    skip_missed: bool = Field(default=False, description="Do not make up for ticks that passed while no daemon ran.")
    overlap: Overlap = Field(default="skip", description=_OVERLAP)

    @model_validator(mode="after")
    def _has_one_timezone(self) -> Self:
        check_one_timezone(self.schedule, self.timezone)
        return self

    @property
    def effective_timezone(self) -> str:
        return split_timezone(self.schedule)[0] or self.timezone

    @property
    def label(self) -> str:
        return f"{cron_label(self.schedule)} ({self.effective_timezone})"

    def ticks(self, after: datetime) -> Iterator[datetime]:
        return parse_schedule(self.schedule).ticks(self.effective_timezone, after)


class WebhookTriggerConfig(BaseTriggerConfig):
    """Starts a run for each signed request."""

    type: Literal["webhook"] = Field(default="webhook", description="The kind of trigger.")
    secret: Text = Field(repr=False, description="The key that requests are signed with.")
    signature: Literal["standard", "github", "slack", "stripe"] = Field(
        default="standard", description="Whose scheme they are signed by. `standard` is Standard Webhooks, or Svix."
    )
    roles: tuple[Text, ...] = Field(default=(), description=_ROLES)
    overlap: Overlap = Field(default="allow", description=_OVERLAP)


class FileTriggerConfig(BaseTriggerConfig):
    """Starts a run for each file that is added, modified or deleted."""

    type: Literal["file"] = Field(default="file", description="The kind of trigger.")
    paths: tuple[Text, ...] = Field(min_length=1, description="Files and folders, from the manifest's folder.")
    extensions: tuple[Text, ...] = Field(default=(), description="Only files that end in one of these.")
    ignore_paths: tuple[Text, ...] = Field(default=(), description="Names or paths to leave out. `*` matches any text.")
    recursive: bool = Field(default=True, description="Look into subfolders.")
    debounce: NonNegativeInt = Field(default=1000, description="Milliseconds for which a file must stay unchanged.")
    roles: tuple[Text, ...] = Field(default=(), description=_ROLES)
    overlap: Overlap = Field(default="queue", description=_OVERLAP)


TriggerConfig = Annotated[TimeTriggerConfig | WebhookTriggerConfig | FileTriggerConfig, Field(discriminator="type")]

Named = TypeVar("Named", bound=TriggerConfig | AlertConfig)


def name_of(config: TriggerConfig | AlertConfig) -> str:
    return config.id if isinstance(config, AlertConfig) else config.name or config.type


def _distinct(configs: tuple[Named, ...]) -> tuple[Named, ...]:
    names = [name_of(config) for config in configs]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"two are called '{twice}'; give each a name of its own")
    return configs


Triggers = Annotated[tuple[TriggerConfig, ...], AfterValidator(_distinct)]
Alerts = Annotated[tuple[AlertConfig, ...], AfterValidator(_distinct)]
