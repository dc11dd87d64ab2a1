import sqlite3
from contextlib import closing

import openai
import pytest

from tests.protocols.openai.chat.chat import connect, order
from tests.protocols.openai.responses.client import MANIFEST, answer, requests_in
from tests.support.daemon import wait_until
from tests.support.upstream import Call, Calls, Hold, Say, script


def finished(client, response_id):
    wait_until(lambda: client.responses.retrieve(response_id).status not in ("queued", "in_progress"))
    return client.responses.retrieve(response_id)


def outline(events):
    return [(event.sequence_number, event.type, getattr(event, "delta", None)) for event in events]


def test_a_background_response_is_polled_to_its_end(client, upstream):
    response = client.responses.create(model="desk", input=script(hold := Hold()), background=True)
    assert response.status == "queued"
    wait_until(lambda: upstream.is_holding(hold))
    assert client.responses.retrieve(response.id).status == "in_progress"
    with pytest.raises(openai.ConflictError):
        client.responses.create(model="desk", input="And?", previous_response_id=response.id)
    upstream.release(hold)
    assert finished(client, response.id).output_text == "so far and the rest"
    assert client.responses.cancel(response.id).status == "completed"


def test_cancelling_stops_the_model_and_can_be_repeated(client, upstream):
    response = client.responses.create(model="desk", input=script(hold := Hold()), background=True)
    wait_until(lambda: upstream.is_holding(hold))
    assert [client.responses.cancel(response.id).status for _ in range(2)] == ["cancelled"] * 2
    wait_until(lambda: upstream.hung_up(hold))


def test_a_stream_resumes_with_the_same_numbers(client, upstream):
    before = []
    with client.responses.create(model="desk", input=script(hold := Hold()), background=True, stream=True) as stream:
        for event in stream:
            before.append(event)
            if event.type == "response.output_text.delta":
                break
    response_id, last = before[0].response.id, before[-1].sequence_number
    with client.responses.retrieve(response_id, stream=True, starting_after=last) as stream:
        upstream.release(hold)
        after = list(stream)
    assert outline([*before, *after]) == outline(client.responses.retrieve(response_id, stream=True))
    with client.responses.stream(response_id=response_id, starting_after=last) as helper:
        assert outline(helper) == outline(after)
        assert helper.get_final_response().output_text == "so far and the rest"


@pytest.mark.soak
def test_responses_outlive_a_crash_and_the_pruning_of_their_events(start_daemon, upstream):
    daemon = start_daemon(MANIFEST, "--protocol", "openai")
    steps = [Calls(Call("refund", order_id=order()), text=text) for text in ("First", "Second")]
    with connect(daemon) as client:
        chain = [client.responses.create(model="desk", input=script(*steps, Say("Done")))]
        for _ in steps:
            answers = [answer(request) for request in requests_in(chain[-1])]
            chain.append(client.responses.create(model="desk", input=answers, previous_response_id=chain[-1].id))
        with client.responses.create(model="desk", input=script(hold := Hold()), background=True, stream=True) as live:
            cut_off = next(live).response.id
            next(event for event in live if event.type == "response.output_text.delta")
        with closing(sqlite3.connect(daemon.folder / ".agentpool/agents.db")) as database:
            wait_until(lambda: database.execute("select 1 from events where batch like '%far%'").fetchall())
            daemon.kill()
            with database:  # as if those runs had ended long ago
                database.execute("update runs set ended_at = 1 where ended_at is not null")
            upstream.release(hold)
            daemon.restart()
            pruned = "select count(*) = 0 from events join runs on runs.id = run_id where ended_at = 1"
            wait_until(lambda: database.execute(pruned).fetchone()[0])
        assert finished(client, cut_off).output_text == "so far and the rest"
        first, *later = [response.output_text for response in chain]
        assert first.startswith("First\n\nApproval needed:")  # the client has not yet shown that it knows the items
        assert later == ["Second", "Done"]
        for response in chain:
            stored = client.responses.retrieve(response.id)
            assert (stored.output, stored.usage) == (response.output, response.usage)
            assert list(client.responses.retrieve(response.id, stream=True))[-1].response.output == response.output
        with pytest.raises(openai.BadRequestError, match="no longer kept"):
            client.responses.retrieve(chain[0].id, stream=True, starting_after=3)
