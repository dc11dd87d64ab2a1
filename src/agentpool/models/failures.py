"""Turns what pydantic-ai and the providers' SDKs raise into a code and a sentence for the caller."""

from __future__ import annotations

import re

from pydantic_ai import exceptions as ai

from agentpool.errors import Failure, FailureCode
from agentpool.network import connection_problem, is_permanent

TRANSIENT_CODES = ("model_unavailable", "model_rate_limited")

_ADVICE = ("pydantic.dev", "github.com/pydantic", "Agent(")
_SECRET = re.compile(r"\b(?:sk-|gsk_|xai-|AIza)[\w*.-]{8,}|(?<=Bearer )\S+")
_MAX_DETAIL = 400
_MAX_SEARCHED = 4000
# Through a gateway, any provider's wording can come over any API.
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
# Known by name, because importing an SDK to catch its errors would slow every start.
_TRANSPORT_ERRORS = {"httpx2.TransportError", "openai.APIConnectionError", "anthropic.APIConnectionError"}
_TIMEOUTS = {"httpx2.TimeoutException", "openai.APITimeoutError", "anthropic.APITimeoutError"}
_SDK_ERRORS = {"httpx2.DecodingError", "openai.APIError", "anthropic.APIError"}


class BreakerOpen(ai.ModelUnavailableError):
    """No request was sent, because the model has failed too often."""


def is_transient(error: BaseException) -> bool:
    """Whether a request may succeed later: after a rate limit, a timeout, a lost connection or a server error."""
    if isinstance(error, ai.ModelConnectionError):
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
    # The whole body, since a gateway may put the provider's words in a field of its own.
    return status == 413 or bool(_OVERFLOW.search(str(error.body or error.message)[:_MAX_SEARCHED]))


def describe_failure(error: BaseException) -> Failure | None:
    """Why a model call failed, or None if `error` did not come from a model or from pydantic-ai."""
    match error:
        case ai.FallbackExceptionGroup():
            return _describe_fallback(error)
        case BaseExceptionGroup():
            return next(filter(None, map(describe_failure, error.exceptions)), None)
        case ai.ModelAPIError():
            code, what = _classify(error)
            return _failure(code, f"The model {error.model_name!r} {what}", _provider_words(error))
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


def _describe_fallback(group: ai.FallbackExceptionGroup) -> Failure:
    failures = list(filter(None, map(describe_failure, group.exceptions)))
    codes: set[FailureCode] = {failure.code for failure in failures}
    code = codes.pop() if len(codes) == 1 else "model_unavailable"
    return Failure(code, " ".join(["Every fallback model failed.", *(failure.message for failure in failures)]))


def _classify(error: ai.ModelAPIError) -> tuple[FailureCode, str]:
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
    if is_overflow(error) or _UNSUPPORTED_FILE.search(_message_in(error.body)):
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


def _provider_words(error: ai.ModelAPIError) -> str:
    if isinstance(error, ai.ModelFeatureUnsupportedError):
        return error.message
    # A provider that refuses a key often quotes it.
    if isinstance(error, ai.ModelAuthenticationError) or getattr(error, "status_code", None) == 401:
        return ""
    if type(error) is ai.ModelRequestRejectedError and error.body is None:  # by pydantic-ai, before it was sent
        return error.message.replace("`OpenAIResponsesModel`", "`api_type: responses`").replace("=False`", ": false`")
    return _message_in(error.body)


def _message_in(body: object) -> str:
    match body:
        case {"message": str(message)} | {"detail": str(message)}:
            return message
        case {"error": object() as inner} | [object() as inner]:
            return _message_in(inner)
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
        return _failure("model_unavailable", "The model failed", _message_in(getattr(error, "body", None)))
    return None


def _failure(code: FailureCode, summary: str, detail: str = "") -> Failure:
    sentences = re.split(r"(?<=\.) ", " ".join(detail.split()))
    detail = " ".join(sentence for sentence in sentences if not any(advice in sentence for advice in _ADVICE))
    detail = _SECRET.sub("[hidden]", detail)[:_MAX_DETAIL].rstrip(".")
    return Failure(code, f"{summary}: {detail}." if detail else f"{summary}.")
