"""The cost of a model's response, in US dollars."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from genai_prices import calc_price
from genai_prices.data_snapshot import get_snapshot
from pydantic_ai.usage import RequestUsage

from agentpool.manifest.models import PriceConfig

_MILLION = 1_000_000
_LISTED_RATES = {
    "input": "input_mtok",
    "output": "output_mtok",
    "cached_input": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
}
_SAMPLE = RequestUsage(
    input_tokens=90_000_049,
    cache_read_tokens=1_000_003,
    cache_write_tokens=2_000_029,
    output_tokens=50_000_017,
    output_reasoning_tokens=3_000_017,
)
"""Has every usual kind of token, and is large enough to pass every tier of a price."""

BYTES_PER_TOKEN = 4
TOKENS_PER_FILE = 1000
HIDDEN_TOKENS = 2048
"""The most that a provider adds to a request, such as its instructions for tools."""
MAX_OUTPUT_TOKENS = 2**17
"""The most that a model without `max_tokens` is taken to write."""


class RequestSize(NamedTuple):
    """The bytes of text in a request or a response, and the number of files."""

    length: int
    files: int = 0

    @property
    def likely_tokens(self) -> int:
        return math.ceil(self.length / BYTES_PER_TOKEN) + self.files * TOKENS_PER_FILE


@dataclass(frozen=True, slots=True)
class ModelPricing:
    """Prices a model's usage at the manifest's price, or else at the price that genai-prices lists."""

    name: str
    provider: str
    base_url: str | None
    price: PriceConfig | None
    is_reported: bool = False
    """Whether the provider reports the cost of each response."""

    @property
    def is_known(self) -> bool:
        """Whether the cost of the model's responses will be known."""
        return bool(self.price or self.is_reported) or self.cost(RequestUsage(input_tokens=1)) is not None

    def max_cost(self, size: RequestSize, max_tokens: int | None, context_window: int | None = None) -> float | None:
        """The most that a request can cost, or None if that is unknown. A token has at least one byte."""
        sent = context_window if size.files else size.length + HIDDEN_TOKENS
        written = max_tokens or min(context_window or MAX_OUTPUT_TOKENS, MAX_OUTPUT_TOKENS)
        cost = self.cost(RequestUsage(input_tokens=sent or 1, output_tokens=written))
        return None if cost is None or (cost and not sent) else float(cost)

    def cost(self, usage: RequestUsage, reported_name: str | None = None) -> Decimal | None:
        """The cost, or None if the price or the number of tokens is unknown.

        `reported_name` is the model's name in its response. It may have a listed price where the configured name, such
        as that of an Azure deployment, has none.
        """
        if (price := self.price) and not any(rate for _, rate in price):
            return Decimal(0)
        if usage.unmeasured_requests or not usage.total_tokens:
            return None
        if price is None:
            names = dict.fromkeys([reported_name or self.name, self.name])
            return next((cost for name in names if (cost := self._listed_cost(usage, name)) is not None), None)
        return _cost_at(price, usage)

    def _listed_cost(self, usage: RequestUsage, name: str) -> Decimal | None:
        if not (provider := _listing_provider(name, self.provider, self.base_url)):
            return None
        if _is_plain(usage) and (price := _flat_price(name, provider, get_snapshot().timestamp)):
            return _cost_at(price, usage)
        with suppress(ValueError):  # usage that the price list cannot account for
            return calc_price(usage, name, provider_id=provider).total_price
        return None


def _cost_at(price: PriceConfig, usage: RequestUsage) -> Decimal:
    read, written = usage.cache_read_tokens, usage.cache_write_tokens
    return (
        max(usage.input_tokens - read - written, 0) * price.input
        + read * (price.input if price.cached_input is None else price.cached_input)
        + written * (price.input if price.cache_write is None else price.cache_write)
        + usage.output_tokens * price.output
    ) / _MILLION


def _is_plain(usage: RequestUsage) -> bool:
    """Whether the usage has only the kinds of tokens that `_SAMPLE` has, in amounts that fit together."""
    return (
        all(name in vars(_SAMPLE) for name, amount in vars(usage).items() if amount)
        and usage.cache_read_tokens + usage.cache_write_tokens <= usage.input_tokens
        and usage.output_reasoning_tokens <= usage.output_tokens
    )


@lru_cache(maxsize=1024)
def _flat_price(name: str, provider: str, listed_at: datetime) -> PriceConfig | None:
    """A listed price as four rates, if those give its cost of plain usage. genai-prices takes ten times as long."""
    with suppress(ValueError):  # includes a rate that is missing or has tiers
        listed = calc_price(_SAMPLE, name, provider_id=provider)
        if listed.model.prices is listed.model_price:  # it does not depend on the time
            rates = {field: getattr(listed.model_price, key) for field, key in _LISTED_RATES.items()}
            price = PriceConfig.model_validate(rates)
            return price if _cost_at(price, _SAMPLE) == listed.total_price else None
    return None


@lru_cache(maxsize=1024)
def _listing_provider(name: str, provider: str, base_url: str | None) -> str | None:
    """The provider whose price list has this model: the one at `base_url`, or else the configured one."""
    if base_url:
        with suppress(LookupError):
            return calc_price(RequestUsage(), name, provider_api_url=base_url).provider.id
    with suppress(LookupError):
        return calc_price(RequestUsage(), name, provider_id=provider).provider.id
    return None


def reported_cost(usage: object) -> Decimal | None:
    """The `cost` that gateways add to the usage of OpenAI's APIs. Perplexity's is a map with a `total_cost`."""
    match getattr(usage, "cost", None):
        case bool():
            return None
        case (int(cost) | float(cost)) | {"total_cost": int(cost) | float(cost)} if 0 <= cost < math.inf:
            return Decimal(str(cost))
        case _:
            return None
