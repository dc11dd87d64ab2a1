"""The stored form of a batch of events, in which consecutive deltas of one message share their ids."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Discriminator

from agentpool.events import Event, ReasoningDelta, TextDelta


@dataclass(frozen=True, slots=True)
class DeltaSeries:
    """Stands for one event for each of `texts`."""

    session_id: str
    message_id: str
    texts: list[str]
    type: Literal["text_deltas", "reasoning_deltas"]


StoredBatch = list[Annotated[Event | DeltaSeries, Discriminator("type")]]


def pack(events: Iterable[Event]) -> StoredBatch:
    batch: StoredBatch = []
    series: DeltaSeries | None = None
    for event in events:
        if not isinstance(event, TextDelta | ReasoningDelta):
            batch.append(event)
            series = None
            continue
        kind = "text_deltas" if isinstance(event, TextDelta) else "reasoning_deltas"
        if not (
            series and (series.message_id, series.session_id, series.type) == (event.message_id, event.session_id, kind)
        ):
            batch.append(series := DeltaSeries(event.session_id, event.message_id, [], kind))
        series.texts.append(event.text)
    return batch


def unpack(batch: StoredBatch) -> list[Event]:
    events: list[Event] = []
    for item in batch:
        if isinstance(item, DeltaSeries):
            delta = TextDelta if item.type == "text_deltas" else ReasoningDelta
            events += [delta(item.session_id, item.message_id, text) for text in item.texts]
        else:
            events.append(item)
    return events
