"""Charges and records the model requests of LangChain and LangGraph agents, which their callbacks report."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncGenerator, Collection, Generator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain, takewhile
from typing import Any, NamedTuple
from uuid import UUID

from langchain_core.callbacks import AsyncCallbackHandler, BaseCallbackHandler
from langchain_core.messages import LC_ID_PREFIX, AIMessage, AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGeneration, LLMResult
from pydantic_ai.usage import RequestUsage

from agentpool.adapters.python import langchain_requests
from agentpool.errors import RunError
from agentpool.manifest import Manifest
from agentpool.manifest.models import ProviderModelConfig
from agentpool.messages import Message, Usage, now
from agentpool.models.prices import ModelPricing, RequestSize
from agentpool.models.request_recorder import ProviderAttempt, current_recorder
from agentpool.nodes.node import Turn
from agentpool.response_limits import response_too_long
from agentpool.spend.meter import unpriced_error

_Tokens = tuple[int, int]
"""The input and output tokens of a request."""


def pricing_of(manifest: Manifest, name: str, provider: object) -> ModelPricing:
    """A model has the `price` of a variant with the same model name, or else its list price."""
    variants = (variant for variant in manifest.model_variants.values() if isinstance(variant, ProviderModelConfig))
    price = next((v.price for v in variants if v.price and v.identifier.partition(":")[2] == name), None)
    return ModelPricing(name, str(provider), None, price)


def reported_model(message: AIMessage) -> str:
    return str(message.response_metadata.get("model_name") or message.response_metadata.get("model") or "")


def reported_usage(message: AIMessage, pricing: ModelPricing) -> Usage | None:
    if not (tokens := message.usage_metadata):
        return None
    cached = tokens.get("input_token_details", {}).get("cache_read") or 0
    reasoning = tokens.get("output_token_details", {}).get("reasoning") or 0
    return _priced(pricing, tokens["input_tokens"], tokens["output_tokens"], cached, reasoning)


def answers_in(response: LLMResult) -> Generator[AIMessage]:
    for choices in response.generations:
        match choices:
            case [ChatGeneration(message=AIMessage() as message), *_]:
                yield message
            case _:
                pass


class _HeldAttempt(NamedTuple):
    attempt: ProviderAttempt
    task: str | None
    message_ids: Collection[str | None]
    tokens: _Tokens | None


class HeldAttempts:
    """A graph's model requests, until each can be recorded with the message that it led to, in that one's session.

    A node may return an answer under a new id. The copy is then known by its numbers of tokens, so that the request is
    counted once.
    """

    def __init__(self, stored: Iterable[Message]) -> None:
        """`stored` are the turn's messages from before a pause."""
        self._held: list[_HeldAttempt] = []
        self._seen_tokens = {(m.usage.input_tokens, m.usage.output_tokens) for m in stored if m.usage}
        self._counted_ids: set[str | None] = set()

    def hold(self, attempt: ProviderAttempt, task: str | None, answer: AIMessage | None, run_id: UUID) -> bool:
        """Keep an attempt. Returns False instead if its message was counted before LangChain reported its end."""
        # A chunk that the provider gave no id is named after LangChain's run.
        ids = (answer.id, f"{LC_ID_PREFIX}-{run_id}") if answer else ()
        tokens = _tokens_of(answer) if answer else None
        if tokens:
            self._seen_tokens.add(tokens)
        if is_new := self._counted_ids.isdisjoint(ids):
            self._held.append(_HeldAttempt(attempt, task, ids, tokens))
        return is_new

    def take(self, message: AIMessage) -> list[ProviderAttempt] | None:
        """The attempt that gave a message, after those of its task that failed before it.

        The caller counts the message's usage, unless the result is None, which means that it was counted already.
        """
        tokens = _tokens_of(message)
        by_id = (held for held in self._held if message.id in held.message_ids)
        by_tokens = (held for held in self._held if tokens and held.tokens == tokens)
        if not (last := next(chain(by_id, by_tokens), None)):
            if tokens in self._seen_tokens:
                return None
            self._counted_ids.add(message.id)
            return []
        earlier = takewhile(lambda held: held is not last, self._held)
        taken = [*(held for held in earlier if held.task == last.task and held.attempt.error), last]
        self._held = [held for held in self._held if not any(held is it for it in taken)]
        return [held.attempt for held in taken]

    def take_rest(self) -> list[ProviderAttempt]:
        rest, self._held = self._held, []
        return [held.attempt for held in rest]


def _tokens_of(message: AIMessage) -> _Tokens | None:
    return (usage["input_tokens"], usage["output_tokens"]) if (usage := message.usage_metadata) else None


@asynccontextmanager
async def metering_callbacks(turn: Turn, held: HeldAttempts | None = None) -> AsyncGenerator[list[BaseCallbackHandler]]:
    """The callbacks that charge a runnable's model requests to the turn, and record them."""
    tracker = _RequestTracker(turn, held)
    try:
        yield [tracker, _BudgetCallback(tracker)] if turn.meter.has_budget else [tracker]
    finally:
        tracker.close()


@dataclass(slots=True)
class _OpenRequest:
    pricing: ModelPricing
    size: RequestSize
    messages: list[BaseMessage]
    settings: dict[str, Any]
    invocation: dict[str, Any]
    task: str | None
    started_at: datetime = field(default_factory=now)
    reservation: str | None = None
    tokens: list[str] = field(default_factory=list[str])
    """The text that has arrived."""
    received: int = 0
    """The characters of text, reasoning and tool arguments that have arrived."""


class _RequestTracker(BaseCallbackHandler):
    """Follows each request from its start to its end. LangChain calls it in whichever thread makes the request."""

    raise_error = run_inline = True

    def __init__(self, turn: Turn, held: HeldAttempts | None) -> None:
        self.loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self._meter = turn.meter
        self._count_usage = turn.count_usage
        self._recorder = current_recorder.get()
        self._held = held
        self._manifest = turn.run.host.manifest
        self._open: dict[UUID, _OpenRequest] = {}

    def on_chat_model_start(
        self, serialized: dict[str, Any], messages: list[list[BaseMessage]], *, run_id: UUID, **kwargs: Any
    ) -> None:
        about: dict[str, Any] = kwargs.get("metadata") or {}
        pricing = pricing_of(self._manifest, str(about.get("ls_model_name") or ""), about.get("ls_provider"))
        invocation: dict[str, Any] = kwargs.get("invocation_params") or {}
        sent = [message for batch in messages for message in batch]
        blocks = [block for message in sent for block in message.content_blocks]
        texts = [block for block in blocks if block["type"] not in ("image", "audio", "video", "file")]
        size = RequestSize(len(str([texts, invocation]).encode(errors="replace")), len(blocks) - len(texts))
        settings, task = langchain_requests.sent_settings(about), about.get("langgraph_checkpoint_ns")
        self._open[run_id] = _OpenRequest(pricing, size, sent, settings, invocation, task)
        if self._meter.has_budget and threading.get_ident() != self._thread:
            asyncio.run_coroutine_threadsafe(self.reserve(run_id), self.loop).result()

    def on_llm_new_token(self, token: Any, *, run_id: UUID, **kwargs: Any) -> None:
        """Also stops an endless response. The transcript would not, if it is a call's arguments or is not shown."""
        if not (request := self._open.get(run_id)):
            return
        request.tokens.append(text := token if isinstance(token, str) else str(AIMessage(token).text))
        request.received += len(text) or _size_besides_text(getattr(kwargs.get("chunk"), "message", None))
        if request.received > (limit := self._manifest.limits.max_response_size):
            raise response_too_long(limit)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        request = self._open.get(run_id)
        self._end_on_loop(run_id, next(answers_in(response), None), None)
        if request and not request.reservation:  # a request that blocked the event loop could not reserve
            self._require_price(request)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        self._end_on_loop(run_id, None, error)

    async def reserve(self, run_id: UUID) -> None:
        if not (request := self._open.pop(run_id, None)):
            raise RunError("The run has ended.", "cancelled")
        self._require_price(request)
        max_cost = request.pricing.max_cost(request.size, request.settings.get("max_tokens"))
        request.reservation = await self._meter.reserve(max_cost)
        self._open[run_id] = request

    def close(self) -> None:
        """Record the requests whose answer became no message, and those that were cancelled."""
        held, self._held = self._held, None
        for attempt in held.take_rest() if held else ():
            if not attempt.error:  # the recorder counts the others
                self._count_usage(attempt.usage)
            self._record(attempt)
        for run_id in list(self._open):
            self._end(run_id, None, asyncio.CancelledError())

    def _require_price(self, request: _OpenRequest) -> None:
        if self._meter.has_budget and not request.pricing.is_known:
            raise unpriced_error(request.pricing.name or request.pricing.provider)

    def _end_on_loop(self, run_id: UUID, answer: AIMessage | None, error: BaseException | None) -> None:
        if threading.get_ident() == self._thread:
            self._end(run_id, answer, error)
        else:
            self.loop.call_soon_threadsafe(self._end, run_id, answer, error)

    def _end(self, run_id: UUID, answer: AIMessage | None, error: BaseException | None) -> None:
        if not (request := self._open.pop(run_id, None)):
            return
        pricing, usage = request.pricing, None
        if answer:
            if not pricing.name:
                provider = answer.response_metadata.get("model_provider")
                pricing = pricing_of(self._manifest, reported_model(answer), provider)
            usage = reported_usage(answer, pricing)
        elif isinstance(error, Exception) and not any(request.tokens) and not isinstance(error, RunError):
            usage = Usage(requests=1, cost=0)
        received = answer or AIMessage("".join(request.tokens))
        written = RequestSize(max(len(f"{received.text}{received.tool_calls or ''}"), request.received))
        charged = usage or _priced(pricing, request.size.likely_tokens, written.likely_tokens)
        self._meter.record(pricing.name, charged, request.reservation, is_estimate=usage is None)
        attempt = ProviderAttempt(
            model=pricing.name or "model",
            messages=list(langchain_requests.sent_messages(request.messages)),
            settings=request.settings,
            parameters=langchain_requests.offered_tools(request.invocation),
            response=langchain_requests.response_of(received),
            error=error,
            usage=charged,
            is_estimate=usage is None,
            started_at=request.started_at,
            ended_at=now(),
            has_unparsed_text=False,
        )
        if not (self._held and self._held.hold(attempt, request.task, answer, run_id)):
            self._record(attempt)

    def _record(self, attempt: ProviderAttempt) -> None:
        if self._recorder:
            self._recorder.add(attempt)


class _BudgetCallback(AsyncCallbackHandler):
    """Reserves for an async request. The tracker does that for one in a thread, where LangChain ignores its errors."""

    raise_error = True

    def __init__(self, tracker: _RequestTracker) -> None:
        self._tracker = tracker

    async def on_chat_model_start(
        self, serialized: dict[str, Any], messages: list[list[BaseMessage]], *, run_id: UUID, **kwargs: Any
    ) -> None:
        if asyncio.get_running_loop() is self._tracker.loop:
            await self._tracker.reserve(run_id)


def _size_besides_text(chunk: object) -> int:
    """At least 1, so that a stream of empty chunks ends too."""
    if not isinstance(chunk, AIMessageChunk):
        return 1
    arguments = sum(len(call["args"] or "") for call in chunk.tool_call_chunks)
    return arguments or len(langchain_requests.read_reasoning(chunk)) or 1


def _priced(pricing: ModelPricing, sent: int, received: int, cached: int = 0, reasoning: int = 0) -> Usage:
    cost = pricing.cost(RequestUsage(input_tokens=sent, output_tokens=received, cache_read_tokens=cached))
    return Usage(1, sent, received, cached, reasoning, None if cost is None else float(cost))
