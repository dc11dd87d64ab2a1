"""Embedders, which turn text into vectors: a provider's through pydantic-ai, or a small model in this process."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Sequence
from decimal import Decimal
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from pydantic_ai.embeddings import EmbeddingModel, EmbeddingResult, EmbeddingSettings, infer_embedding_model
from pydantic_ai.embeddings.result import EmbedInputType
from pydantic_ai.embeddings.wrapper import WrapperEmbeddingModel
from pydantic_ai.exceptions import UserError
from pydantic_ai.providers import Provider
from pydantic_ai.usage import RequestUsage

from agentpool.extras import install_advice
from agentpool.manifest.knowledge import LOCAL_EMBEDDER, EmbedderConfig
from agentpool.manifest.models import PriceConfig
from agentpool.messages import Usage
from agentpool.models.prices import ModelPricing, RequestSize
from agentpool.models.providers import ModelSetupError, embedding_model, has_listed_price
from agentpool.spend.meter import current_meter, unpriced_error
from agentpool.user_state import models_folder

if TYPE_CHECKING:
    from fastembed import TextEmbedding

DEFAULT_LOCAL_MODEL = "Xenova/all-MiniLM-L6-v2"

_IN_PROCESS = (LOCAL_EMBEDDER, "sentence-transformers")
_LOADING = threading.Lock()


def build_embedder(config: EmbedderConfig) -> tuple[EmbeddingModel, Provider[Any] | None]:
    """Build an embedder and its provider, without a download or a request. Raises `ModelSetupError`."""
    kind, _, name = config.identifier.partition(":")
    extra, library = ("embedder", "fastembed") if kind == LOCAL_EMBEDDER else ("knowledge", "numpy")
    if not find_spec(library):
        raise ModelSetupError(f"'{config.identifier}' {install_advice(extra)}")
    if kind not in _IN_PROCESS:
        model, provider = embedding_model(config)
        return MeteredEmbeddingModel(model, config.price), provider
    if config.base_url or config.api_key:
        raise ModelSetupError(f"'{config.identifier}' runs in this process; remove base_url and api_key")
    if kind == LOCAL_EMBEDDER:
        return LocalEmbeddingModel(name or DEFAULT_LOCAL_MODEL), None
    try:
        return infer_embedding_model(config.identifier), None
    except (ImportError, UserError) as error:
        raise ModelSetupError(f"'{config.identifier}' needs a package that is not installed: {error}") from error


def has_known_cost(config: EmbedderConfig) -> bool:
    """Whether a budget can be kept over this embedder. One that runs in this process costs nothing."""
    return config.price is not None or config.identifier.partition(":")[0] in _IN_PROCESS or has_listed_price(config)


class MeteredEmbeddingModel(WrapperEmbeddingModel):
    """Charges each request to the current meter."""

    def __init__(self, wrapped: EmbeddingModel, price: Decimal | None) -> None:
        super().__init__(wrapped)
        rates = None if price is None else PriceConfig(input=price, output=Decimal(0))
        self._pricing = ModelPricing(wrapped.model_name, wrapped.system, wrapped.base_url, rates)

    async def embed(
        self, inputs: str | Sequence[str], *, input_type: EmbedInputType, settings: EmbeddingSettings | None = None
    ) -> EmbeddingResult:
        if (meter := current_meter.get()) is None:
            return await self.wrapped.embed(inputs, input_type=input_type, settings=settings)
        if meter.has_budget and not self._pricing.is_known:
            raise unpriced_error(self.model_name)
        size = RequestSize(len("".join(inputs).encode()))
        reservation = await meter.reserve(self._cost(size.length))  # a token has at least one byte
        usage, is_estimate = Usage(requests=1, cost=0), False  # providers do not charge for a request that fails
        try:
            result = await self.wrapped.embed(inputs, input_type=input_type, settings=settings)
            tokens, is_estimate = result.usage.input_tokens or size.likely_tokens, not result.usage.input_tokens
            usage = Usage(requests=1, input_tokens=tokens, cost=self._cost(tokens))
        finally:
            meter.record(self.model_name, usage, reservation, is_estimate=is_estimate)
        return result

    def _cost(self, tokens: int) -> float | None:
        cost = self._pricing.cost(RequestUsage(input_tokens=tokens))
        return None if cost is None else float(cost)


class LocalEmbeddingModel(EmbeddingModel):
    """A model of FastEmbed. It is downloaded from Hugging Face on first use."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    @property
    def model_name(self) -> str:
        return self._name

    @property
    def system(self) -> str:
        return LOCAL_EMBEDDER

    async def embed(
        self, inputs: str | Sequence[str], *, input_type: EmbedInputType, settings: EmbeddingSettings | None = None
    ) -> EmbeddingResult:
        texts, _ = self.prepare_embed(inputs, settings)

        def run() -> list[list[float]]:
            with _LOADING:
                model = _load(self._name)
            # One at a time: in a batch each text is padded to the longest, which costs more than it saves.
            embed = model.query_embed if input_type == "query" else model.passage_embed
            return [vector.tolist() for text in texts for vector in embed([text])]

        vectors = await asyncio.to_thread(run)
        return EmbeddingResult(
            vectors, inputs=texts, input_type=input_type, model_name=self._name, provider_name=self.system
        )


@cache
def _load(name: str) -> TextEmbedding:
    import onnxruntime  # pyright: ignore[reportMissingTypeStubs]
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    onnxruntime.disable_telemetry_events()  # pyright: ignore[reportUnknownMemberType]
    if name == DEFAULT_LOCAL_MODEL and all(known["model"] != name for known in TextEmbedding.list_supported_models()):
        source, file = ModelSource(hf=name), "onnx/model_quantized.onnx"
        TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, source, dim=384, model_file=file)
    return TextEmbedding(name, cache_dir=str(models_folder()), threads=1)  # the other cores are for runs
