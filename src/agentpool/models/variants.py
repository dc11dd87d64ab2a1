"""The models of a pool: those that a client may choose between, and the breakers that all of them share."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AsyncExitStack

from pydantic_ai.models import Model

from agentpool.errors import RunError
from agentpool.manifest import ModelConfig
from agentpool.manifest.models import ResilienceConfig
from agentpool.models import CircuitBreakers, ModelSetupError, build_model


class ModelVariants:
    """The manifest's `model_variants`. Each is built when first chosen, so one that lacks its key stops nothing."""

    def __init__(self, configs: Mapping[str, ModelConfig], resilience: ResilienceConfig | None = None) -> None:
        self.names = tuple(configs)
        self.breakers = CircuitBreakers()
        self._resilience = resilience
        self._configs = configs
        self._built: dict[str, Model] = {}
        self._stack = AsyncExitStack()

    def build(self, config: ModelConfig) -> Model:
        """A model under the pool's `resilience` and breakers. Raises `ModelSetupError`."""
        return build_model(config, self._resilience, self.breakers)

    async def get(self, name: str) -> Model:
        if name not in self._configs:
            raise RunError(
                f"There is no model {name!r}. Available: {', '.join(self.names) or 'none'}.", "invalid_input"
            )
        if name not in self._built:
            try:
                self._built[name] = self.build(self._configs[name])
            except ModelSetupError as error:
                raise RunError(f"The model {name} cannot be used: {error}.", "misconfigured") from error
            await self._stack.enter_async_context(self._built[name])
        return self._built[name]

    async def aclose(self) -> None:
        await self._stack.aclose()
