"""Config models for triggers and alerts, and the parser for their schedules.

Schedules may use the syntax of crontab, Kubernetes, Spring, Quartz, EventBridge or Jenkins. They are translated for
cronsim, which computes the times.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import count
from typing import Annotated, Any, Literal, Self, TypeVar
from zoneinfo import ZoneInfo, available_timezones

from pydantic import AfterValidator, Field, NonNegativeInt, model_validator

from agentpool.manifest.values import (
    Config,
    Duration,
    Template,
    Text,
    Url,
    closest_match,
    must_match,
    validated_by,
)

_MACROS = {
    "@YEARLY": "0 0 1 1 *",
    "@ANNUALLY": "0 0 1 1 *",
    "@MONTHLY": "0 0 1 * *",
    "@WEEKLY": "0 0 * * 0",
    "@DAILY": "0 0 * * *",
    "@MIDNIGHT": "0 0 * * *",
    "@HOURLY": "0 * * * *",
}
_UNITS = {"day": 86400, "hour": 3600, "minute": 60, "second": 1}
_LONGEST_INTERVAL = 366 * _UNITS["day"]
_WEEKDAYS = ("SUNDAY", "MONDAY", "TUESDAY", "WEDNESDAY", "THURSDAY", "FRIDAY", "SATURDAY")
_MONTHS = (
    *("JANUARY", "FEBRUARY", "MARCH", "APRIL", "MAY", "JUNE"),
    *("JULY", "AUGUST", "SEPTEMBER", "OCTOBER", "NOVEMBER", "DECEMBER"),
)
_RANGES = (range(60), range(60), range(24), range(1, 32), range(1, 13), range(7))
_DAY, _MONTH, _WEEKDAY = 3, 4, 5
_WEEKDAY_NUMBER = re.compile(r"(?<![#/\d])\d+")


@dataclass(frozen=True, slots=True)
class CronSchedule:
    """Six cron fields in cronsim's syntax, starting with the seconds."""

    fields: tuple[str, ...]

    def ticks(self, timezone: str, after: datetime) -> Iterator[datetime]:
        """The times that follow `after`, in UTC."""
        from cronsim import CronSim

        seconds = sorted(CronSim(" ".join(self.fields), after).seconds)
        start = (after - timedelta(minutes=1)).astimezone(ZoneInfo(timezone))
        # cronsim allows for clock changes only with five fields, so the seconds are added here.
        for minute in CronSim(" ".join(self.fields[1:]), start):
            for second in seconds:
                # In the repeated hour of a clock change, cronsim first yields times from the earlier occurrence.
                if (tick := minute.astimezone(UTC) + timedelta(seconds=second)) > after:
                    yield (after := tick)

    @property
    def label(self) -> str:
        from cronsim import CronSim

        return CronSim(" ".join(self.fields), datetime.now(UTC)).explain()


@dataclass(frozen=True, slots=True)
class IntervalSchedule:
    """A fixed interval, counted from the Unix epoch so that every process computes the same times."""

    seconds: int

    def ticks(self, timezone: str, after: datetime) -> Iterator[datetime]:
        first = int(after.timestamp()) // self.seconds + 1
        return (datetime.fromtimestamp(number * self.seconds, UTC) for number in count(first))

    @property
    def label(self) -> str:
        number, unit = next((self.seconds // size, unit) for unit, size in _UNITS.items() if not self.seconds % size)
        return f"Every {unit}" if number == 1 else f"Every {number} {unit}s"


def split_timezone(schedule: str) -> tuple[str | None, str]:
    """Split a schedule into the zone of a leading `CRON_TZ=` or `TZ=`, if any, and the rest."""
    found = re.fullmatch(r"\s*(?:CRON_)?TZ=(\S+)\s+(.*)", schedule, re.DOTALL)
    return (found[1], found[2]) if found else (None, schedule)


def parse_schedule(schedule: str) -> CronSchedule | IntervalSchedule:
    """Parse a schedule, or raise `ValueError`. Cron field values are checked only when ticks are computed."""
    text = " ".join(split_timezone(schedule)[1].upper().split())
    if found := re.fullmatch(r"@EVERY ((?:\d+[DHMS])+)|RATE\((\d+ (?:MINUTE|HOUR|DAY))S?\)", text):
        return _parse_interval(found[1] or found[2])
    if text.startswith("@") and text not in _MACROS:
        raise ValueError(f"the names are {', '.join(_MACROS).lower()} and @every, as in '@every 1h30m'")
    wrapped = re.fullmatch(r"CRON\((.*)\)", text)
    fields = (wrapped[1] if wrapped else _MACROS.get(text, text)).split()
    # EventBridge has the year last and no second. It always has a `?`, where the others have the hour or month.
    if len(fields) == 5 or (len(fields) == 6 and (wrapped or "?" in (fields[2], fields[4]))):
        fields.insert(0, "0")
    elif len(fields) == 6 and fields[_DAY] == "?" and _WEEKDAY_NUMBER.search(fields[_WEEKDAY]):
        raise ValueError(
            "Quartz counts weekdays from Sunday and Spring from Monday, so name the day, as in MON or FRIL"
        )
    if len(fields) == 7:
        if fields.pop() not in ("*", "?"):
            raise ValueError("the year must be *")
        fields[_WEEKDAY] = _WEEKDAY_NUMBER.sub(_from_quartz_weekday, fields[_WEEKDAY])
    if len(fields) != 6:
        raise ValueError("wrong number of fields")
    seed = zlib.crc32(text.encode())
    return CronSchedule(
        tuple(
            ",".join(_translate_term(term, index, seed) for term in field.split(","))
            for index, field in enumerate(fields)
        )
    )


def _parse_interval(text: str) -> IntervalSchedule:
    sizes = {unit[0].upper(): size for unit, size in _UNITS.items()}
    seconds = sum(int(number) * sizes[unit] for number, unit in re.findall(r"(\d+) ?([DHMS])", text))
    if not 0 < seconds <= _LONGEST_INTERVAL:
        raise ValueError("the interval must be from a second to a year")
    return IntervalSchedule(seconds)


def _from_quartz_weekday(found: re.Match[str]) -> str:
    if not 1 <= int(found[0]) <= 7:
        raise ValueError("with a year, the weekdays are 1 to 7, from Sunday")
    return str(int(found[0]) - 1)


def _translate_term(term: str, index: int, seed: int) -> str:
    """Translate one comma-separated item of a cron field to cronsim's syntax."""
    values = _RANGES[index]
    if term == "?" and index in (_DAY, _WEEKDAY):
        return "*"
    for number, name in enumerate({_MONTH: _MONTHS, _WEEKDAY: _WEEKDAYS}.get(index, ()), values.start):
        term = re.sub(f"{name}|{name[:3]}", str(number), term)
    if found := re.fullmatch(r"H(?:\((\d+)-(\d+)\))?(?:/([1-9]\d*))?", term):  # Jenkins: a hashed value
        low, high = int(found[1] or values.start), int(found[2] or (28 if index == _DAY else values[-1]))
        if choices := range(low, high + 1)[: int(found[3]) if found[3] else None]:
            first = choices[seed % len(choices)]
            return f"{first}-{high}/{found[3]}" if found[3] else str(first)
    if found := re.fullmatch(r"(\d+)-(\d+)(?:/([1-9]\d*))?", term):
        first, last = (0 if (index, int(end)) == (_WEEKDAY, 7) else int(end) for end in found.group(1, 2))
        if int(found[1]) > int(found[2]) and first in values and last in values:  # such as FRI-MON or 22-2
            covered = [*range(first, values.stop), *range(values.start, last + 1)] if first > last else range(last + 1)
            return ",".join(map(str, covered[:: int(found[3] or 1)]))
    return term


Operator = Literal["gt", "gte", "lt", "lte", "eq", "ne"]
Format = Literal["discord", "slack", "json"]
Overlap = Literal["skip", "queue", "allow"]

_OVERLAP_DESCRIPTION = "While this trigger's last run is unfinished: skip the new one, queue it, or allow both."
SCHEDULE_FORMS = "Five cron fields, six with the second first, or a form such as `@daily` or `@every 15m`."
_ROLES_DESCRIPTION = (
    "The roles of its runs, such as `admin`. Default: none, since their input may be a stranger's text."
)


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
        intended = closest_match(name, available_timezones())
        advice = f"did you mean '{intended}'?" if intended else "write one such as Europe/Oslo or UTC"
        raise ValueError(f"'{name}' is not a time zone; {advice}") from None


def documented_pattern(pattern: str, in_words: str) -> tuple[Any, Any]:
    """Like `must_match`, for a pattern that the JSON Schema shows too."""
    return must_match(pattern, f"must be {in_words}"), Field(json_schema_extra={"pattern": pattern})


Cron = Annotated[str, Field(max_length=200), validated_by(_check_cron)]
TimeZone = Annotated[str, validated_by(_check_timezone)]
Metric = Annotated[
    str,
    Field(max_length=200),
    must_match(r"[\w-]+(\.[\w-]+)*", "must name a field of the answer, such as error_rate or totals.errors"),
]
Name = Annotated[
    str,
    *documented_pattern(
        r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}$", "a letter or digit, then up to 63 of those, `_`, `.` and `-`"
    ),
]


class ChannelConfig(Config):
    """A webhook that receives notifications."""

    webhook: Url = Field(repr=False, description="Where messages are posted.")
    format: Format = Field(default="json", description="The format of the messages.")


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
    """The keys that every trigger has."""

    name: Name | None = Field(default=None, description="Default: its type. Two of one type need names.")
    enabled: bool = Field(default=True, description="With false, it never fires.")
    template: Template | None = Field(default=None, description="A Jinja2 template for the run's input.")
    notify: ChannelConfig | None = Field(default=None, description="Notified when its run waits for a person.")


class TimeTriggerConfig(BaseTriggerConfig):
    """Starts a run at the times of a cron schedule."""

    type: Literal["time"] = Field(default="time", description="The kind of trigger.")
    schedule: Cron = Field(description=SCHEDULE_FORMS)
    timezone: TimeZone = Field(default="UTC", description="The schedule's time zone, such as Europe/Oslo.")
    prompt: Text = Field(description="The run's input.")
    skip_missed: bool = Field(default=False, description="Do not make up for ticks that passed while no daemon ran.")
    overlap: Overlap = Field(default="skip", description=_OVERLAP_DESCRIPTION)

    @model_validator(mode="after")
    def _check_timezones(self) -> Self:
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
        default="standard", description="The signature scheme. `standard` is Standard Webhooks, or Svix."
    )
    roles: tuple[Text, ...] = Field(default=(), description=_ROLES_DESCRIPTION)
    overlap: Overlap = Field(default="allow", description=_OVERLAP_DESCRIPTION)


class FileTriggerConfig(BaseTriggerConfig):
    """Starts a run for each file that is added, modified or deleted."""

    type: Literal["file"] = Field(default="file", description="The kind of trigger.")
    paths: tuple[Text, ...] = Field(min_length=1, description="Files and folders, from the manifest's folder.")
    extensions: tuple[Text, ...] = Field(default=(), description="Only files that end in one of these.")
    ignore_paths: tuple[Text, ...] = Field(default=(), description="Names or paths to leave out. `*` matches any text.")
    recursive: bool = Field(default=True, description="Look into subfolders.")
    debounce: NonNegativeInt = Field(default=1000, description="Milliseconds for which a file must stay unchanged.")
    roles: tuple[Text, ...] = Field(default=(), description=_ROLES_DESCRIPTION)
    overlap: Overlap = Field(default="queue", description=_OVERLAP_DESCRIPTION)


TriggerConfig = Annotated[TimeTriggerConfig | WebhookTriggerConfig | FileTriggerConfig, Field(discriminator="type")]

Named = TypeVar("Named", bound=TriggerConfig | AlertConfig)


def effective_name(config: TriggerConfig | AlertConfig) -> str:
    return config.id if isinstance(config, AlertConfig) else config.name or config.type


def _check_unique_names(configs: tuple[Named, ...]) -> tuple[Named, ...]:
    names = [effective_name(config) for config in configs]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"two are called '{twice}'; give each a name of its own")
    return configs


Triggers = Annotated[tuple[TriggerConfig, ...], AfterValidator(_check_unique_names)]
Alerts = Annotated[tuple[AlertConfig, ...], AfterValidator(_check_unique_names)]
