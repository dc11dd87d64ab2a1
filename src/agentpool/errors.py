"""The exceptions that agentpool raises. Every message is safe to show to the caller.

AgentPoolError
├── ManifestError       the manifest, or something it names, is wrong
├── InvalidRequest      the request is malformed or contradictory
├── NotFound            the node, session, run or interrupt does not exist, or is hidden from the caller
├── Conflict            the object's current state does not allow the request
├── Forbidden           the caller lacks the permission
├── TooManyRequests     a rate limit is used up, or a queue is full
│   └── BudgetExceeded  a budget of the caller's key, user or workspace is spent
├── Unavailable         the pool is not running, or its database cannot be used
└── RunError            a run gave no answer
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, cast

from agentpool.decoding import repair_fields, well_formed

MAX_MESSAGE_LENGTH = 2**16

FailureCode = Literal[
    "model_unavailable",  # cannot be reached, timed out, or answered with a server error
    "model_rate_limited",
    "model_refused",  # rejected the request: a bad key, an unknown model, too long a context
    "model_misbehaved",  # cut its stream short, or never produced valid output
    "invalid_input",
    "refused",  # by middleware
    "limit_exceeded",
    "budget_exceeded",
    "timed_out",
    "cancelled",
    "interrupted",  # the process that ran it stopped
    "misconfigured",
    "internal",
]


@dataclass(frozen=True, slots=True)
class Failure:
    """Why a run failed. The message holds no secret and no stack trace."""

    code: FailureCode
    message: str

    def __post_init__(self) -> None:
        repair_fields(self, "message")

    @property
    def may_precede_prompt(self) -> bool:
        """Whether a run can fail this way before its prompt is stored."""
        return self.code in ("invalid_input", "misconfigured", "interrupted", "internal")


@dataclass(frozen=True, slots=True)
class ManifestProblem:
    """One mistake in a manifest. Lines and columns count from 1."""

    file: str
    line: int
    column: int
    message: str
    severity: Literal["error", "warning"] = "error"

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}: {self.severity}: {self.message}"


class AgentPoolError(Exception):
    """The base of every error that agentpool raises on purpose."""

    def __str__(self) -> str:
        return well_formed(super().__str__())


class ManifestError(AgentPoolError):
    def __init__(self, problems: Sequence[ManifestProblem]) -> None:
        """If one missing extra causes several problems, only the first is kept."""
        by_cause: dict[str | int, ManifestProblem] = {}
        for index, problem in enumerate(problems):
            advice = re.search(r"needs the '[\w-]+' extra; run: .*", problem.message)
            by_cause.setdefault(advice[0] if advice else index, problem)
        self.problems = tuple(by_cause.values())
        super().__init__("\n".join(map(str, self.problems)))


class InvalidRequest(AgentPoolError):
    pass


class NotFound(AgentPoolError):
    pass


class Conflict(AgentPoolError):
    pass


class IdempotencyConflict(Conflict):
    """An idempotency key was used before, for a different request."""


class Forbidden(AgentPoolError):
    pass


class TooManyRequests(AgentPoolError):
    code = "too_many_requests"

    def __init__(self, message: str, retry_after: int, advice: str | None = None) -> None:
        super().__init__(f"{message} {advice or f'Try again in {retry_after} s.'}")
        self.retry_after = retry_after


class BudgetExceeded(TooManyRequests):
    code = "budget_exceeded"

    def __init__(self, message: str, renews_at: datetime) -> None:
        seconds = math.ceil((renews_at - datetime.now(UTC)).total_seconds())
        super().__init__(message, max(seconds, 1), f"It renews at {renews_at:%Y-%m-%dT%H:%M:%SZ}.")
        self.renews_at = renews_at


class Unavailable(AgentPoolError):
    pass


def first_error(error: BaseException) -> BaseException:
    """The first error in a group, however deeply it is nested. Any other error is returned as it is."""
    while isinstance(error, BaseExceptionGroup):
        error = cast("BaseExceptionGroup[BaseException]", error).exceptions[0]
    return error


def shortened(message: str) -> str:
    """Cut a message that quotes a huge value. Its last word goes too, since half a secret would escape redaction."""
    if len(message) <= MAX_MESSAGE_LENGTH:
        return message
    kept = message[:MAX_MESSAGE_LENGTH].rpartition(" ")[0]
    return f"{kept} [{len(message) - len(kept)} more characters are left out]"


class RunError(AgentPoolError):
    """A run failed or was cancelled. A node raises it to fail its run with a chosen message."""

    def __init__(self, message: str, code: FailureCode = "internal") -> None:
        message = shortened(message)
        super().__init__(message)
        self.failure = Failure(code, message)
