"""What lies between a provider's socket and its SDK, so that a streamed token costs little. `tap.py` says how."""

from agentpool.models.wire.sdks import build_provider, trim_requests
from agentpool.models.wire.tap import StreamTap

__all__ = ["StreamTap", "build_provider", "trim_requests"]
