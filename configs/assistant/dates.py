"""Parses days and times as people write them. Ambiguous input is rejected, with advice on how to write it."""

import re
from datetime import UTC, date, datetime, time, timedelta

_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_RELATIVE_DAYS = {"yesterday": -1, "today": 0, "tomorrow": 1}
_CLOCK = re.compile(r"(?:\bat )?\b(?:(noon)|(\d{1,2})(?::(\d\d))? ?([ap])m|(\d{1,2}):(\d\d)(?::00)?)\b")


def parse_day(text: str, now: datetime) -> date:
    """Parse a day, or raise `ValueError`. A weekday means its next occurrence after today."""
    words = " ".join(text.lower().split())
    today = now.date()
    if words in _RELATIVE_DAYS:
        return today + timedelta(_RELATIVE_DAYS[words])
    if (name := re.sub(r"^(next|on) ", "", words)) in _WEEKDAYS:
        return today + timedelta((_WEEKDAYS.index(name) - today.weekday() - 1) % 7 + 1)
    if span := re.fullmatch(r"in (\d{1,3}) (day|week)s?", words):
        return today + timedelta(**{f"{span[2]}s": int(span[1])})
    try:
        return date.fromisoformat(words)
    except ValueError:
        advice = f"write today, tomorrow, a weekday, 'in 3 days' or a date. Today is {today:%A} {today}"
        raise ValueError(f"{text!r} is not a day; {advice}.") from None


def parse_moment(text: str, now: datetime) -> datetime:
    """Parse a date and time in the zone of `now`. Raises `ValueError` unless the text names exactly one."""
    words = " ".join(text.lower().replace(",", " ").split())
    if span := re.fullmatch(r"in (\d{1,4}) (minute|hour)s?", words):
        later = now.astimezone(UTC) + timedelta(**{f"{span[2]}s": int(span[1])})
        return later.astimezone(now.tzinfo).replace(second=0, microsecond=0)
    if re.fullmatch(r"\d{4}-\d\d-\d\d[t ]\d\d:[\d:.]+(z|[+-][\d:]+)?", words):
        moment = datetime.fromisoformat(words.upper())
        return (
            moment.astimezone(now.tzinfo) if moment.tzinfo else _require_unambiguous(moment.replace(tzinfo=now.tzinfo))
        )
    if not (clock := _CLOCK.search(words)):
        raise ValueError(f"{text!r} has no clear time of day; write it as 'tomorrow 2pm' or 'friday 14:30'.")
    day = parse_day(words.replace(clock[0], " ", 1).strip() or "today", now)
    return _require_unambiguous(datetime.combine(day, _clock_time(clock), now.tzinfo))


def _clock_time(clock: re.Match[str]) -> time:
    noon, hour, minute, half, hour_of_24, minute_of_24 = clock.groups()
    if noon:
        return time(12)
    if not half:
        return time(int(hour_of_24), int(minute_of_24))
    if not 1 <= int(hour) <= 12:
        raise ValueError(f"{clock[0]!r} is not a time of day.")
    return time(int(hour) % 12 + (12 if half == "p" else 0), int(minute or 0))


def _require_unambiguous(moment: datetime) -> datetime:
    """Reject a local time that a clock change skips or repeats."""
    first, second = moment.replace(fold=0), moment.replace(fold=1)
    if first.utcoffset() == second.utcoffset():
        return moment
    if first.timestamp() > second.timestamp():
        raise ValueError(f"The clocks skip {moment:%Y-%m-%d %H:%M}; choose another time.")
    raise ValueError(f"The clocks pass that time twice; write {first.isoformat()} or {second.isoformat()}.")
