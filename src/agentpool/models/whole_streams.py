"""Keeps half an answer from passing as a whole one."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.exceptions import ModelConnectionError
from pydantic_ai.messages import ModelMessage
from pydantic_ai.models import ModelRequestParameters, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings


class WholeStreamModel(WrapperModel):
    """Fails a stream that ends before the provider's closing event, which pydantic-ai only notes and then uses."""

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        async with super().request_stream(messages, model_settings, model_request_parameters, run_context) as stream:
            yield stream
        # A stream that its reader left early is incomplete too, and nothing public tells the two apart.
        read_to_the_end = stream._finished  # pyright: ignore[reportPrivateUsage]
        # The Responses API can call a response incomplete for a reason other than a limit or a filter, or for none.
        unexplained = getattr(stream, "_status", None) == "incomplete" and stream.finish_reason is None
        if read_to_the_end and (stream.state == "incomplete" or unexplained) and not stream.cancelled:
            raise ModelConnectionError(self.model_name, "The stream ended before its closing event", phase="read")
