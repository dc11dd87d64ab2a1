"""Language models, built from the manifest, and what their failures mean."""

from __future__ import annotations

import os

import pydantic_ai
from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel

from agentpool.manifest import FallbackModelConfig, ModelConfig, ProviderModelConfig, ScriptedModelConfig
from agentpool.models.failures import describe_failure
from agentpool.models.providers import ModelSetupError, provider_model
from agentpool.models.scripted import scripted_model

__all__ = ["ModelSetupError", "build_model", "describe_failure"]

# Nothing phones home, and nothing prints where a protocol may own the terminal.
pydantic_ai.BANNER_ENABLED = False
os.environ.setdefault("PYDANTIC_AI_NO_VERSION_CHECK", "1")


def build_model(config: ModelConfig) -> Model:
    """The model that `config` describes. Its HTTP clients close when it, or its agent, is left as a context manager.

    Raises:
        ModelSetupError: The provider is unknown, not installed, or lacks its key.
    """
    match config:
        case ProviderModelConfig():
            return provider_model(config)
        case ScriptedModelConfig():
            return scripted_model(config)
        case FallbackModelConfig():
            return FallbackModel(*map(build_model, config.models))
