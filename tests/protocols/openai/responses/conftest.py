import pytest

from tests.protocols.openai.chat.chat import connect
from tests.protocols.openai.responses.client import MANIFEST
from tests.support.daemon import Daemon, write_manifest


@pytest.fixture(scope="package")
def daemon(tmp_path_factory, upstream):
    config = write_manifest(tmp_path_factory.mktemp("responses"), MANIFEST)
    with Daemon(config, "--protocol", "openai", "--allow-anonymous") as daemon:
        yield daemon


@pytest.fixture(scope="package")
def client(daemon):
    with connect(daemon) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def respond(client, request):
    """Gives a finished response. A test that takes it runs streamed and not."""

    def respond(input, model="desk", **options):
        if request.param == "whole":
            return client.responses.create(model=model, input=input, **options)
        with client.responses.stream(model=model, input=input, **options) as stream:
            events = list(stream)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        return events[-1].response

    return respond
