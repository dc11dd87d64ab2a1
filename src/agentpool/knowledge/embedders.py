"""Embedders, which turn text into vectors: a provider's through pydantic-ai, or a small model in this process."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from pydantic_ai.embeddings import EmbeddingModel, EmbeddingResult, EmbeddingSettings, infer_embedding_model
from pydantic_ai.embeddings.result import EmbedInputType
from pydantic_ai.exceptions import UserError
from pydantic_ai.providers import Provider

from agentpool.extras import install_advice
from agentpool.manifest.knowledge import LOCAL_EMBEDDER, EmbedderConfig
from agentpool.models.providers import ModelSetupError, embedding_model
from agentpool.user_state import models_folder

if TYPE_CHECKING:
    from fastembed import TextEmbedding

DEFAULT_LOCAL_MODEL = "Xenova/all-MiniLM-L6-v2"

_LOADING = threading.Lock()


def build_embedder(config: EmbedderConfig) -> tuple[EmbeddingModel, Provider[Any] | None]:
    """Build an embedder and its provider, without a download or a request. Raises `ModelSetupError`."""
    kind, _, name = config.identifier.partition(":")
    extra, library = ("embedder", "fastembed") if kind == LOCAL_EMBEDDER else ("knowledge", "numpy")
    if not find_spec(library):
        raise ModelSetupError(f"'{config.identifier}' {install_advice(extra)}")
    if kind not in (LOCAL_EMBEDDER, "sentence-transformers"):
        return embedding_model(config)
    if config.base_url or config.api_key:
        raise ModelSetupError(f"'{config.identifier}' runs in this process; remove base_url and api_key")
    if kind == LOCAL_EMBEDDER:
        return LocalEmbeddingModel(name or DEFAULT_LOCAL_MODEL), None
    try:
        return infer_embedding_model(config.identifier), None
    except (ImportError, UserError) as error:
        raise ModelSetupError(f"'{config.identifier}' needs a package that is not installed: {error}") from error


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
