"""Charges the model requests of LangChain and LangGraph agents, which their callbacks report."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncGenerator, Generator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from langchain_core.callbacks import AsyncCallbackHandler, BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, LLMResult
from pydantic_ai.usage import RequestUsage

from agentpool.errors import RunError
from agentpool.manifest import Manifest
from agentpool.manifest.models import ProviderModelConfig
from agentpool.messages import Usage
from agentpool.models.prices import ModelPricing, RequestSize
from agentpool.nodes.node import Turn
from agentpool.spend.meter import unpriced_error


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


@asynccontextmanager
async def metering_callbacks(turn: Turn) -> AsyncGenerator[list[BaseCallbackHandler]]:
    """The callbacks that charge a runnable's model requests to the turn."""
    recorder = _RequestRecorder(turn)
    try:
        yield [recorder, _BudgetCallback(recorder)] if turn.meter.has_budget else [recorder]
    finally:
        recorder.close()


@dataclass(slots=True)
class _OpenRequest:
    pricing: ModelPricing
    size: RequestSize
    max_tokens: int | None
    reservation: str | None = None
    written: int = 0
    """The bytes of text that have arrived."""


class _RequestRecorder(BaseCallbackHandler):
    """Follows each request from its start to its end. LangChain calls it in whichever thread makes the request."""

    raise_error = run_inline = True

    def __init__(self, turn: Turn) -> None:
        self.loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self._meter = turn.meter
        self._manifest = turn.run.host.manifest
        self._open: dict[UUID, _OpenRequest] = {}

    def on_chat_model_start(
        self, serialized: dict[str, Any], messages: list[list[BaseMessage]], *, run_id: UUID, **kwargs: Any
    ) -> None:
        about: dict[str, Any] = kwargs.get("metadata") or {}
        pricing = pricing_of(self._manifest, str(about.get("ls_model_name") or ""), about.get("ls_provider"))
        blocks = [block for batch in messages for message in batch for block in message.content_blocks]
        texts = [block for block in blocks if block["type"] not in ("image", "audio", "video", "file")]
        length = len(str([texts, kwargs.get("invocation_params")]).encode(errors="replace"))
        request = _OpenRequest(pricing, RequestSize(length, len(blocks) - len(texts)), about.get("ls_max_tokens"))
        self._open[run_id] = request
        if self._meter.has_budget and threading.get_ident() != self._thread:
            asyncio.run_coroutine_threadsafe(self.reserve(run_id), self.loop).result()

    def on_llm_new_token(self, token: Any, *, run_id: UUID, **kwargs: Any) -> None:
        if request := self._open.get(run_id):
            request.written += len(token)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        request = self._open.get(run_id)
        self._end_on_loop(run_id, next(answers_in(response), None), is_refused=False)
        if request and not request.reservation:  # a request that blocked the event loop could not reserve
            self._require_price(request)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        self._end_on_loop(run_id, None, is_refused=isinstance(error, Exception))

    async def reserve(self, run_id: UUID) -> None:
        if not (request := self._open.pop(run_id, None)):
            raise RunError("The run has ended.", "cancelled")
        self._require_price(request)
        request.reservation = await self._meter.reserve(request.pricing.max_cost(request.size, request.max_tokens))
        self._open[run_id] = request

    def close(self) -> None:
        """Record the requests that were cancelled."""
        for run_id in list(self._open):
            self._end(run_id, None, False)

    def _require_price(self, request: _OpenRequest) -> None:
        if self._meter.has_budget and not request.pricing.is_known:
            raise unpriced_error(request.pricing.name or request.pricing.provider)

    def _end_on_loop(self, run_id: UUID, answer: AIMessage | None, *, is_refused: bool) -> None:
        if threading.get_ident() == self._thread:
            self._end(run_id, answer, is_refused)
        else:
            self.loop.call_soon_threadsafe(self._end, run_id, answer, is_refused)

    def _end(self, run_id: UUID, answer: AIMessage | None, is_refused: bool) -> None:
        if not (request := self._open.pop(run_id, None)):
            return
        pricing, usage = request.pricing, None
        if answer:
            if not pricing.name:
                provider = answer.response_metadata.get("model_provider")
                pricing = pricing_of(self._manifest, reported_model(answer), provider)
            usage, request.written = reported_usage(answer, pricing), len(f"{answer.text}{answer.tool_calls or ''}")
        elif is_refused and not request.written:
            usage = Usage(requests=1, cost=0)
        charged = usage or _priced(pricing, request.size.likely_tokens, RequestSize(request.written).likely_tokens)
        self._meter.record(pricing.name, charged, request.reservation, is_estimate=usage is None)


class _BudgetCallback(AsyncCallbackHandler):
    """Reserves for an async request. The recorder does that for one in a thread, where LangChain ignores its errors."""

    raise_error = True

    def __init__(self, recorder: _RequestRecorder) -> None:
        self._recorder = recorder

    async def on_chat_model_start(
        self, serialized: dict[str, Any], messages: list[list[BaseMessage]], *, run_id: UUID, **kwargs: Any
    ) -> None:
        if asyncio.get_running_loop() is self._recorder.loop:
            await self._recorder.reserve(run_id)


def _priced(pricing: ModelPricing, sent: int, received: int, cached: int = 0, reasoning: int = 0) -> Usage:
    cost = pricing.cost(RequestUsage(input_tokens=sent, output_tokens=received, cache_read_tokens=cached))
    return Usage(1, sent, received, cached, reasoning, None if cost is None else float(cost))
