"""The former home of `is_failed_finish`."""

from agentpool.models.failures import is_failed_finish as is_failure

__all__ = ["is_failure"]
