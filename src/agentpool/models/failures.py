"""Classifies a model's errors and finish reasons, and turns errors into a code and a sentence for the caller."""

from __future__ import annotations

import re
from typing import Literal

from pydantic_ai import exceptions as ai
from pydantic_ai.messages import ModelResponse

from agentpool.errors import Failure, FailureCode
from agentpool.network import causes, connection_problem, is_permanent
from agentpool.response_limits import ResponseTooLarge

TRANSIENT_CODES = ("model_unavailable", "model_rate_limited")

# A sentence with one of these is advice for programmers who use pydantic-ai, and is left out of messages.
_LIBRARY_ADVICE = ("pydantic.dev", "github.com/pydantic", "Agent(")
_SECRET = re.compile(r"\b(?:sk-|gsk_|xai-|AIza)[\w*.-]{8,}|(?<=Bearer )\S+")
_MAX_DETAIL_LENGTH = 400
_MAX_SEARCH_LENGTH = 4000
# One pattern for all providers, because a gateway passes on any provider's wording over any API.
_OVERFLOW = re.compile(
    "|".join(
        (
            r"\b(exceed\w*|longer than|larger than|greater than|beyond|over|fit in\w*)\b[^.]{0,60}"
            r"\b(context[ _](length|window|size|limit)|available context"
            r"|max\w*[ _](model|prompt|sequence|input)[ _]len)",
            r"context[ _]?(length|window|size|limit)[ _]?(is |was |has been )?(exceed|overflow|of only)",
            r"maximum (context|prompt) length",  # OpenAI, vLLM, xAI
            r"(prompt|input|conversation) (is )?too (long|large)",  # Anthropic, Bedrock, Ollama
            r"(input|prompt) (token count|tokens?|length)\b[^.]{0,40}\bexceed",  # Gemini, Copilot, SGLang
            r"input token count is \d+ but|prompt exceeds max",  # Vertex AI, Z.ai
            r"max_tokens must be at least 1, got -\d",  # older vLLM, which subtracts the prompt from the window
            r"exceed\w* (the )?(model.s |model |maximum )(token limit|number of tokens allowed)",  # Moonshot
            r"too (many|large for model)\b[^.]{0,20}\b(tokens|maximum)(?![^.]*\bper (min|hour|day))",
            r"`inputs` (tokens \+|must have less than)",  # Together, TGI
            r"range of input length|reduce the length of the messages|tokens to keep from the initial prompt",
            r"(request|entity|payload)[ _]too[ _]large(?![^.]*\bper min)|exceed_context_size",
        )
    ),
    re.IGNORECASE,
)
_UNSUPPORTED_FILE = re.compile(  # llama.cpp and Ollama
    r"(image|audio|video) input is not supported|missing data required for image input|failed to (load|decode) image",
    re.IGNORECASE,
)
# Matched by name, because importing an SDK to catch its errors would slow every start.
_TRANSPORT_ERRORS = {"httpx2.TransportError", "openai.APIConnectionError", "anthropic.APIConnectionError"}
_TIMEOUTS = {"httpx2.TimeoutException", "openai.APITimeoutError", "anthropic.APITimeoutError"}
_SDK_ERRORS = {"httpx2.DecodingError", "openai.APIError", "anthropic.APIError"}

# Servers have many words for a normal end (`eos`, `end_turn`, `COMPLETE`), so only the abnormal ones are listed.
_FAILED_REASON = re.compile(
    "error|abort|fail|cancel|interrupt|time_?out|timed_out|insufficient|exhausted|overload|unavailable|rate_limit"
    "|malformed|unexpected|repetition|incomplete|^(image_)?other$",
    re.IGNORECASE,
)
_LENGTH_REASON = re.compile(r"length|max_\w*tokens|token_limit|context_window", re.IGNORECASE)
_FILTER_REASON = re.compile(
    "content_filter|safety|sensitive|guardrail|recitation|refusal|prohibited|blocklist", re.IGNORECASE
)


class BreakerOpen(ai.ModelUnavailableError):
    """No request was sent, because the model has failed too often."""


def is_transient(error: BaseException) -> bool:
    """Whether a request may succeed later: after a rate limit, a timeout, a lost connection or a server error."""
    if isinstance(error, ai.ModelConnectionError) and not _too_large(error):
        return not is_permanent(error)
    failure = describe_failure(error)
    return failure is not None and failure.code in TRANSIENT_CODES


def is_overflow(error: BaseException) -> bool:
    """Whether the request was too long for the model, or for one of several fallback models."""
    if isinstance(error, ai.FallbackExceptionGroup):
        return any(map(is_overflow, error.exceptions))
    if isinstance(error, ai.ModelContextWindowExceededError):
        return True
    if not isinstance(error, ai.ModelAPIError):
        return False
    status = error.status_code if isinstance(error, ai.ModelHTTPError) else None
    if status in (401, 429) or isinstance(error, ai.ModelRateLimitError | ai.ModelQuotaExceededError):
        return False
    # The whole body is searched, since a gateway may nest the provider's message in another field.
    return status == 413 or bool(_OVERFLOW.search(str(error.body or error.message)[:_MAX_SEARCH_LENGTH]))


def describe_failure(error: BaseException) -> Failure | None:
    """Why a model call failed, or None if `error` did not come from a model or from pydantic-ai."""
    match error:
        case _ if not isinstance(error, BaseExceptionGroup) and (excess := _too_large(error)):
            return _failure("limit_exceeded", "The model was stopped", str(excess))
        case ai.FallbackExceptionGroup():
            return _describe_fallback(error)
        case BaseExceptionGroup():
            return next(filter(None, map(describe_failure, error.exceptions)), None)
        case ai.ModelAPIError():
            code, problem = _classify(error)
            return _failure(code, f"The model {error.model_name!r} {problem}", _provider_message(error))
        case ai.UsageLimitExceeded() | ai.ConcurrencyLimitExceeded():
            return _failure("limit_exceeded", "The run reached a limit", error.message)
        case ai.ContentFilterError():
            return _failure("model_refused", "The provider's content filter stopped the answer")
        case ai.OutputTokenLimitExceeded():
            return _failure("limit_exceeded", "The model reached its token limit (max_tokens) before it had an answer")
        case ai.UnexpectedModelBehavior():
            return _failure("model_misbehaved", "The model gave no usable answer", error.message)
        case ai.UserError():
            return _failure("misconfigured", "The agent cannot run as it is set up", error.message)
        case _:
            return _describe_sdk_error(error)


def is_failed_finish(reason: str) -> bool:
    """Whether a provider's finish reason means that it aborted its answer."""
    return bool(_FAILED_REASON.search(reason))


def truncation_reason(reason: str) -> Literal["length", "content_filter"] | None:
    """OpenAI's name for a finish reason, if it means that a token limit or a content filter ended the answer."""
    if is_failed_finish(reason):
        return None
    return "length" if _LENGTH_REASON.search(reason) else "content_filter" if _FILTER_REASON.search(reason) else None


def check_finish_reason(response: ModelResponse, model_name: str) -> None:
    """Raise `ModelServerError` if the provider aborted this response. pydantic-ai would only record the reason."""
    reason = str((response.provider_details or {}).get("finish_reason") or response.finish_reason)
    if response.finish_reason == "error" or is_failed_finish(reason):
        message = f"It ended its answer with the finish reason {reason!r}"
        raise ai.ModelServerError(model_name, message, body=message)


def _too_large(error: BaseException) -> ResponseTooLarge | None:
    return next((cause for cause in causes(error) if isinstance(cause, ResponseTooLarge)), None)


def _describe_fallback(group: ai.FallbackExceptionGroup) -> Failure:
    failures = list(filter(None, map(describe_failure, group.exceptions)))
    codes: set[FailureCode] = {failure.code for failure in failures}
    code = codes.pop() if len(codes) == 1 else "model_unavailable"
    return Failure(code, " ".join(["Every fallback model failed.", *(failure.message for failure in failures)]))


def _classify(error: ai.ModelAPIError) -> tuple[FailureCode, str]:
    """The failure's code, and the rest of a sentence that begins with "The model NAME"."""
    status = error.status_code if isinstance(error, ai.ModelHTTPError) and not error.in_stream else 0
    http = f" (HTTP {status})" if status else ""
    if isinstance(error, BreakerOpen):
        return "model_unavailable", f"keeps failing, so its circuit breaker is open; try again in {error.retry_after} s"
    if isinstance(error, ai.ModelTimeoutError | ai.ModelRequestTimeout) or status == 408:
        return "model_unavailable", f"did not answer in time{http}"
    if problem := connection_problem(error):
        if not isinstance(error, ai.ModelConnectionError):
            return "misconfigured", f"cannot be reached: {problem}"
        if error.phase != "read":
            return "model_unavailable", f"cannot be reached: {problem}"
    # Some servers answer these with 500, but the same request would fail again.
    if is_overflow(error) or _UNSUPPORTED_FILE.search(_message_from_body(error.body)):
        return "model_refused", f"refused the request{http}"
    if isinstance(error, ai.ModelConnectionError):
        if error.__cause__ is None:
            return "model_misbehaved", "ended its stream before the answer was complete"
        return "model_unavailable", "lost its connection" if error.phase == "read" else "cannot be reached"
    if isinstance(error, ai.ModelQuotaExceededError):
        return "model_refused", f"has no quota left{http}"
    if isinstance(error, ai.ModelRateLimitError) or status == 429:
        return "model_rate_limited", f"is rate limited{http}"
    if isinstance(error, ai.ModelAuthenticationError) or status == 401:
        return "model_refused", f"did not accept the API key{http}; set the model's `api_key`"
    if isinstance(error, ai.ModelRequestRejectedError) or 400 <= status < 500:
        return "model_refused", f"refused the request{http}"
    if status or error.in_stream or isinstance(error, ai.ModelUnavailableError | ai.ModelServerError):
        return "model_unavailable", f"failed{http}"
    return "model_misbehaved", "sent an answer that cannot be read"


def _provider_message(error: ai.ModelAPIError) -> str:
    if isinstance(error, ai.ModelFeatureUnsupportedError):
        return error.message
    # A provider that refuses a key often quotes it.
    if isinstance(error, ai.ModelAuthenticationError) or getattr(error, "status_code", None) == 401:
        return ""
    if type(error) is ai.ModelRequestRejectedError and error.body is None:  # pydantic-ai refused to send it
        return error.message.replace("`OpenAIResponsesModel`", "`api_type: responses`").replace("=False`", ": false`")
    return _message_from_body(error.body)


def _message_from_body(body: object) -> str:
    match body:
        case {"message": str(message)} | {"detail": str(message)}:
            return message
        case {"error": object() as inner} | [object() as inner]:
            return _message_from_body(inner)
        case str() if not body.lstrip().startswith("<"):  # a proxy's HTML page explains nothing
            return body
        case _:
            return ""


def _describe_sdk_error(error: BaseException) -> Failure | None:
    kinds = {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(error).__mro__}
    if kinds & _TIMEOUTS:
        return _failure("model_unavailable", "The model did not answer in time")
    if kinds & _TRANSPORT_ERRORS:
        return _failure("model_unavailable", "The connection to the model failed", connection_problem(error) or "")
    if kinds & _SDK_ERRORS:
        return _failure("model_unavailable", "The model failed", _message_from_body(getattr(error, "body", None)))
    return None


def _failure(code: FailureCode, summary: str, detail: str = "") -> Failure:
    """A one-line failure. Keys and advice about the library are removed from `detail`."""
    sentences = re.split(r"(?<=\.) ", " ".join(detail.split()))
    detail = " ".join(sentence for sentence in sentences if not any(advice in sentence for advice in _LIBRARY_ADVICE))
    detail = _SECRET.sub("[hidden]", detail)[:_MAX_DETAIL_LENGTH].rstrip(".")
    return Failure(code, f"{summary}: {detail}." if detail else f"{summary}.")
