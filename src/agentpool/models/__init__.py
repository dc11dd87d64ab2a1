"""Language models, built from the manifest, and what their failures mean."""

from __future__ import annotations

import os

import pydantic_ai
from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel

from agentpool.manifest import FallbackModelConfig, ModelConfig, ProviderModelConfig, ScriptedModelConfig
from agentpool.manifest.models import ResilienceConfig
from agentpool.models.failures import describe_failure
from agentpool.models.providers import ModelSetupError, provider_model
from agentpool.models.resilience import BreakerState, CircuitBreakers, ResilientModel

__all__ = ["BreakerState", "CircuitBreakers", "ModelSetupError", "build_model", "describe_failure"]

# Nothing phones home, and nothing prints where a protocol may own the terminal.
pydantic_ai.BANNER_ENABLED = False
os.environ.setdefault("PYDANTIC_AI_NO_VERSION_CHECK", "1")


def build_model(
    config: ModelConfig, resilience: ResilienceConfig | None = None, breakers: CircuitBreakers | None = None
) -> Model:
    """The model that `config` describes. Its HTTP clients close when it, or its agent, is left as a context manager.

    `resilience` holds where the model sets nothing else. Without `breakers` it shares its breaker with no other.

    Raises:
        ModelSetupError: The provider is unknown, not installed, or lacks its key.
    """
    resilience, breakers = resilience or ResilienceConfig(), breakers or CircuitBreakers()
    match config:
        case ProviderModelConfig():
            return ResilientModel(provider_model(config), config.resilience.over(resilience), breakers.of(config))
        case ScriptedModelConfig():
            from agentpool.models.scripted import scripted_model

            return scripted_model(config)
        case FallbackModelConfig():
            shared = config.resilience.over(resilience)
            return FallbackModel(*(build_model(model, shared, breakers) for model in config.models))
