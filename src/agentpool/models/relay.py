"""A model that streams to its listener, and gives pydantic-ai only the finished response.

On its way through a run, each event passes some ten generators and locks that serve only capabilities and consumers
of pydantic-ai's own stream. Where there are none, this spares them.
"""

from __future__ import annotations

from collections.abc import Callable

from pydantic_ai import messages as ai
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from agentpool.models.resilience import RequestAttempts, ResilientModel
from agentpool.models.wire import StreamTap


class RelayedModel(WrapperModel):
    """For one run of an agent."""

    def __init__(self, model: ResilientModel, attempts: Callable[[], RequestAttempts], tap: StreamTap) -> None:
        super().__init__(model)
        self._model = model
        self._attempts = attempts
        self._tap = tap

    async def request(
        self,
        messages: list[ai.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ai.ModelResponse:
        with self._tap.opened():
            return await self._model.relay(
                self._attempts(), self._hear, messages, model_settings, model_request_parameters
            )

    def _hear(self, event: ai.ModelResponseStreamEvent) -> None:
        if isinstance(event, (ai.PartDeltaEvent, ai.PartStartEvent)):
            self._tap.report(event)
