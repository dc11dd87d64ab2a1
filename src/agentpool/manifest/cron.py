"""Schedules as crontab, Kubernetes, Spring, Quartz, EventBridge and Jenkins write them. cronsim computes the times."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import count
from zoneinfo import ZoneInfo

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
    """Six fields in cronsim's syntax, the second first."""

    fields: tuple[str, ...]

    def ticks(self, timezone: str, after: datetime) -> Iterator[datetime]:
        """The times that follow `after`, in UTC."""
        from cronsim import CronSim

        seconds = sorted(CronSim(" ".join(self.fields), after).seconds)
        start = (after - timedelta(minutes=1)).astimezone(ZoneInfo(timezone))
        # cronsim allows for clock changes only with five fields, so the seconds are added here.
        for minute in CronSim(" ".join(self.fields[1:]), start):
            for second in seconds:
                # From within an hour that repeats, cronsim first gives the times of its earlier passing.
                if (tick := minute.astimezone(UTC) + timedelta(seconds=second)) > after:
                    yield (after := tick)

    @property
    def label(self) -> str:
        from cronsim import CronSim

        return CronSim(" ".join(self.fields), datetime.now(UTC)).explain()


@dataclass(frozen=True, slots=True)
class IntervalSchedule:
    """Counted from 1970 in UTC, so that every process arrives at the same times."""

    seconds: int

    def ticks(self, timezone: str, after: datetime) -> Iterator[datetime]:
        first = int(after.timestamp()) // self.seconds + 1
        return (datetime.fromtimestamp(number * self.seconds, UTC) for number in count(first))

    @property
    def label(self) -> str:
        number, unit = next((self.seconds // size, unit) for unit, size in _UNITS.items() if not self.seconds % size)
        return f"Every {unit}" if number == 1 else f"Every {number} {unit}s"


def split_timezone(schedule: str) -> tuple[str | None, str]:
    """The zone of a leading `CRON_TZ=` or `TZ=`, and the rest."""
    found = re.fullmatch(r"\s*(?:CRON_)?TZ=(\S+)\s+(.*)", schedule, re.DOTALL)
    return (found[1], found[2]) if found else (None, schedule)


def parse_schedule(schedule: str) -> CronSchedule | IntervalSchedule:
    """Raises `ValueError`. The values in a cron field are checked only when its ticks are computed."""
    text = " ".join(split_timezone(schedule)[1].upper().split())
    if found := re.fullmatch(r"@EVERY ((?:\d+[DHMS])+)|RATE\((\d+ (?:MINUTE|HOUR|DAY))S?\)", text):
        return _interval(found[1] or found[2])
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
        tuple(",".join(_term(term, index, seed) for term in field.split(",")) for index, field in enumerate(fields))
    )


def _interval(text: str) -> IntervalSchedule:
    sizes = {unit[0].upper(): size for unit, size in _UNITS.items()}
    seconds = sum(int(number) * sizes[unit] for number, unit in re.findall(r"(\d+) ?([DHMS])", text))
    if not 0 < seconds <= _LONGEST_INTERVAL:
        raise ValueError("the interval must be from a second to a year")
    return IntervalSchedule(seconds)


def _from_quartz_weekday(found: re.Match[str]) -> str:
    if not 1 <= int(found[0]) <= 7:
        raise ValueError("with a year, the weekdays are 1 to 7, from Sunday")
    return str(int(found[0]) - 1)


def _term(term: str, index: int, seed: int) -> str:
    """One item of a field's list, in cronsim's syntax."""
    values = _RANGES[index]
    if term == "?" and index in (_DAY, _WEEKDAY):
        return "*"
    for number, name in enumerate({_MONTH: _MONTHS, _WEEKDAY: _WEEKDAYS}.get(index, ()), values.start):
        term = re.sub(f"{name}|{name[:3]}", str(number), term)
    if found := re.fullmatch(r"H(?:\((\d+)-(\d+)\))?(?:/([1-9]\d*))?", term):  # Jenkins: any one value, but fixed
        low, high = int(found[1] or values.start), int(found[2] or (28 if index == _DAY else values[-1]))
        if choices := range(low, high + 1)[: int(found[3]) if found[3] else None]:
            first = choices[seed % len(choices)]
            return f"{first}-{high}/{found[3]}" if found[3] else str(first)
    if found := re.fullmatch(r"(\d+)-(\d+)(?:/([1-9]\d*))?", term):
        first, last = (0 if (index, int(end)) == (_WEEKDAY, 7) else int(end) for end in found.group(1, 2))
        if int(found[1]) > int(found[2]) and first in values and last in values:  # such as FRI-MON or 22-2
            around = [*range(first, values.stop), *range(values.start, last + 1)] if first > last else range(last + 1)
            return ",".join(map(str, around[:: int(found[3] or 1)]))
    return term
