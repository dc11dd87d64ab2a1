"""What providers' finish reasons mean, where pydantic-ai does not know them or only records them."""

from __future__ import annotations

import re
from typing import Literal

from pydantic_ai.exceptions import ModelServerError
from pydantic_ai.messages import ModelResponse

# Servers have many words for a normal end (`eos`, `end_turn`, `COMPLETE`), so it is the failures that are listed.
_FAILURE = re.compile(
    "error|abort|fail|cancel|interrupt|time_?out|timed_out|insufficient|exhausted|overload|unavailable|rate_limit"
    "|malformed|unexpected|repetition|incomplete|^(image_)?other$",
    re.IGNORECASE,
)
_LENGTH = re.compile(r"length|max_\w*tokens|token_limit|context_window", re.IGNORECASE)
_FILTER = re.compile("content_filter|safety|sensitive|guardrail|recitation|refusal|prohibited|blocklist", re.IGNORECASE)


def is_failure(reason: str) -> bool:
    """Whether a provider's finish reason says that it broke off its answer."""
    return bool(_FAILURE.search(reason))


def standard_reason(reason: str) -> Literal["length", "content_filter"] | None:
    """OpenAI's word for a finish reason that says that a limit or a filter cut the answer."""
    if is_failure(reason):
        return None
    return "length" if _LENGTH.search(reason) else "content_filter" if _FILTER.search(reason) else None


def check_finish_reason(response: ModelResponse, model_name: str) -> None:
    """Raises `ModelServerError` if the provider ended this response with a failure."""
    reason = str((response.provider_details or {}).get("finish_reason") or response.finish_reason)
    if response.finish_reason == "error" or is_failure(reason):
        message = f"It ended its answer with the finish reason {reason!r}"
        raise ModelServerError(model_name, message, body=message)
