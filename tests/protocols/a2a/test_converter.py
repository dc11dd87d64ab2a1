from agentpool.events import MessageRetracted, TextDelta
from agentpool.messages import now
from agentpool.records import Run
from agentpool_server.protocols.a2a.converter import TaskConverter
from tests.support.runs import LOCAL

RUN = Run(
    id="r",
    session_id="s",
    node="desk",
    status="running",
    origin="a2a",
    prompt="hi",
    metadata={},
    detached=True,
    created_at=now(),
)


def chunks(converter, *events):
    for event in events:
        converter.convert(event, RUN.cursor)
    return [(update.append, update.artifact.parts[0].text) for update in converter.take()]


def test_text_that_piles_up_is_one_chunk():
    converter = TaskConverter(RUN, LOCAL, structured=False)
    assert chunks(converter, TextDelta("s", "m", "a"), TextDelta("s", "m", "b")) == [(False, "ab")]
    assert chunks(converter, TextDelta("s", "m", "c"), TextDelta("s", "m", "d")) == [(True, "cd")]


def test_retracted_text_is_replaced():
    converter = TaskConverter(RUN, LOCAL, structured=False)
    chunks(converter, TextDelta("s", "m", "void"))
    assert chunks(converter, TextDelta("s", "m", " too"), MessageRetracted("s", "m")) == [(False, "")]
    assert chunks(converter, TextDelta("s", "n", "valid")) == [(False, "valid")]
