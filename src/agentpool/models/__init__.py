"""Language models: building them from the manifest, retrying their requests, and describing their failures."""

from __future__ import annotations

import os

import pydantic_ai

from agentpool.models.failures import describe_failure
from agentpool.models.providers import ModelSetupError
from agentpool.models.variants import build_model

__all__ = ["ModelSetupError", "build_model", "describe_failure"]

# The banner would corrupt a protocol that runs over stdout, and the version check contacts a server.
pydantic_ai.BANNER_ENABLED = False
os.environ.setdefault("PYDANTIC_AI_NO_VERSION_CHECK", "1")
