import pytest

from tests.protocols.openai.chat.chat import MANIFEST, Chat, connect
from tests.support.daemon import Daemon, free_port, write_manifest


@pytest.fixture(scope="package")
def daemon(tmp_path_factory, upstream):
    config = write_manifest(tmp_path_factory.mktemp("openai"), MANIFEST + "server: {allow_private_urls: true}")
    with Daemon(config, "--protocol", "openai", "--protocol", "rest", env={"CLOSED_PORT": str(free_port())}) as daemon:
        yield daemon


@pytest.fixture(scope="package")
def client(daemon):
    with connect(daemon) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def streamed(request):
    return request.param == "streamed"


@pytest.fixture
def chat(client, streamed):
    """A conversation without a session id. A test that takes it runs streamed and not."""
    return Chat(client, streamed=streamed)
