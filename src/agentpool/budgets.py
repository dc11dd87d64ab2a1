"""Budgets: amounts of money for calendar periods in UTC."""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Literal, Self, cast

Period = Literal["day", "week", "month"]
BudgetScope = Literal["key", "user", "workspace"]

_FORMAT = re.compile(r"\$?(\d{1,9}(?:\.\d{1,9})?) ?(?:/|per) ?(day|week|month)", re.ASCII)


@dataclass(frozen=True, slots=True)
class KeyBudget:
    """The budget of one API key, such as `5/day`."""

    key_id: str
    budget: str


@dataclass(frozen=True, slots=True)
class PeriodBudget:
    """The US dollars that may be spent in each period. A week begins on Monday."""

    dollars: Decimal
    period: Period

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read text such as `5/day`. Raises `ValueError`."""
        if not (match := _FORMAT.fullmatch(text)):
            raise ValueError("must be dollars for a day, week or month, such as 5/day or 99.50/month")
        return cls(Decimal(match[1]), cast(Period, match[2]))

    def __str__(self) -> str:
        return f"{self.dollars:f}/{self.period}"

    def period_at(self, moment: datetime) -> tuple[datetime, datetime]:
        """The start of the period that holds this moment, and the start of the next."""
        midnight = moment.astimezone(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
        match self.period:
            case "day":
                return midnight, midnight + timedelta(days=1)
            case "week":
                monday = midnight - timedelta(days=midnight.weekday())
                return monday, monday + timedelta(weeks=1)
            case "month":
                first = midnight.replace(day=1)
                return first, (first + timedelta(days=31)).replace(day=1)
