"""A template may decline an event, but whatever it reads equals the result of a full parse."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentpool.models.lowlevel.stream_tap import DeltaTemplate, read_delta

TEXTS = st.text('a"\\,:{}é\0', min_size=1, max_size=6) | st.sampled_from(["assistant", "content", ',"obfuscation":"'])


def chunk(text, padding=None, *, delta=(), escaped=False, **fields):
    choice = {"index": 0, "delta": {"role": "assistant", "content": text, **dict(delta)}}
    data = {"id": "a", "choices": [choice], **fields} | ({} if padding is None else {"obfuscation": padding})
    return b"data: " + json.dumps(data, separators=(",", ":"), ensure_ascii=escaped).encode()


EVENTS = st.builds(
    chunk,
    TEXTS | st.sampled_from([None, 7, ["a"]]),
    st.sampled_from([None, "", "x7Qa", '"}']),
    delta=st.sampled_from([{}, {}, {"refusal": "No."}, {"reasoning": "a"}]),
    escaped=st.booleans(),
    usage=st.sampled_from([None, None, {"total_tokens": 3}]),
)


@pytest.mark.parametrize("paddings", [(None, None), ("x7Qa", "b")])
@pytest.mark.parametrize("text", ["One", ",", ":", "a", "content"])
def test_a_template_reads_the_next_delta(text, paddings):
    first = chunk(text, paddings[0])
    assert DeltaTemplate(first, read_delta(first)).read_text(chunk(' "two"\n', paddings[1])) == ' "two"\n'


@pytest.mark.slow
@settings(max_examples=400, derandomize=True, deadline=None)
@given(TEXTS, st.sampled_from([None, "x7Qa"]), st.booleans(), EVENTS)
def test_a_template_agrees_with_a_full_parse(text, padding, escaped, event):
    first = chunk(text, padding, escaped=escaped, usage=None)
    delta = read_delta(first)
    if read := DeltaTemplate(first, delta).read_text(event):
        parsed = read_delta(event)
        assert (parsed.text, parsed.envelope) == (read, delta.envelope)
