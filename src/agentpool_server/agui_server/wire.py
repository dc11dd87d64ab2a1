"""AG-UI's models as JSON and as frames."""

from __future__ import annotations

from typing import Any

from ag_ui import core as ag
from pydantic import BaseModel

from agentpool_server.sse import frame


def dump(model: BaseModel) -> dict[str, Any]:
    """The models themselves leave out optional fields that have no value, which clients refuse as nulls."""
    return model.model_dump(mode="json", by_alias=True)


def frames(*events: ag.BaseEvent) -> bytes:
    return b"".join(frame(dump(event)) for event in events)


def write_state(state: Any) -> Any:
    """Clients know no state as an empty object."""
    return {} if state is None else state


def run_started(asked: ag.RunAgentInput) -> ag.RunStartedEvent:
    return ag.RunStartedEvent(
        thread_id=asked.thread_id,
        run_id=asked.run_id,
        parent_run_id=asked.parent_run_id,
        protocol_version=ag.PROTOCOL_VERSION,
    )
