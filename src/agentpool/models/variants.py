"""Builds a model from its configuration, and holds the models that a pool's clients may choose between."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AsyncExitStack

from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel

from agentpool.errors import RunError
from agentpool.manifest import FallbackModelConfig, ModelConfig, ProviderModelConfig, ScriptedModelConfig
from agentpool.manifest.models import ResilienceConfig
from agentpool.models.metering import MeteredModel, metered
from agentpool.models.providers import ModelSetupError, provider_model, with_bounds
from agentpool.models.resilience import CircuitBreakers, ResilientModel


def build_model(
    config: ModelConfig, resilience: ResilienceConfig | None = None, breakers: CircuitBreakers | None = None
) -> Model:
    """Build the model that `config` describes. Exiting it, or its agent, as a context manager closes its HTTP clients.

    `resilience` gives defaults for the model's own resilience settings. Without `breakers`, the model gets a circuit
    breaker of its own.

    Raises:
        ModelSetupError: The provider is unknown, not installed, or lacks its key.
    """
    resilience, breakers = resilience or ResilienceConfig(), breakers or CircuitBreakers()
    match config:
        case ProviderModelConfig():
            model = provider_model(config)
            own = config.resilience.with_defaults(resilience)
            charged = MeteredModel(with_bounds(model, config.timeout), model.pricing)
            return ResilientModel(charged, own, breakers.for_model(config))
        case ScriptedModelConfig():
            from agentpool.models.scripted import scripted_model

            return metered(scripted_model(config), bounded=False)
        case FallbackModelConfig():
            shared = config.resilience.with_defaults(resilience)
            return FallbackModel(*(build_model(model, shared, breakers) for model in config.models))


def leaf_models(model: Model) -> list[Model]:
    """The models of a fallback at any depth, or else the model itself."""
    if isinstance(model, FallbackModel):
        return [leaf for member in model.models for leaf in leaf_models(member)]
    return [model]


class ModelVariants:
    """The manifest's `model_variants`. Each is built on first use, so a variant without its key affects no other."""

    def __init__(self, configs: Mapping[str, ModelConfig], resilience: ResilienceConfig | None = None) -> None:
        self.names = tuple(configs)
        self.breakers = CircuitBreakers()
        self._resilience = resilience
        self._configs = configs
        self._built: dict[str, Model] = {}
        self._stack = AsyncExitStack()

    def build(self, config: ModelConfig) -> Model:
        """Build a model with the pool's resilience settings and circuit breakers. Raises `ModelSetupError`."""
        return build_model(config, self._resilience, self.breakers)

    async def get(self, name: str) -> Model:
        """The variant with this name. Raises `RunError` if there is none, or it cannot be built."""
        if name not in self._configs:
            available = ", ".join(self.names) or "none"
            raise RunError(f"There is no model {name!r}. Available: {available}.", "invalid_input")
        if name not in self._built:
            try:
                self._built[name] = self.build(self._configs[name])
            except ModelSetupError as error:
                raise RunError(f"The model {name} cannot be used: {error}.", "misconfigured") from error
            await self._stack.enter_async_context(self._built[name])
        return self._built[name]

    async def aclose(self) -> None:
        await self._stack.aclose()
