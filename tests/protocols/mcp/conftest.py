import httpx2
import pytest

from tests.protocols.mcp.clients import FILES, MANIFEST
from tests.support.daemon import DEADLINE, Daemon, write_manifest


@pytest.fixture(scope="package")
def daemon(upstream, tmp_path_factory):
    config = write_manifest(tmp_path_factory.mktemp("mcp"), MANIFEST, FILES)
    with Daemon(config, "--protocol", "mcp", "--protocol", "rest") as daemon:
        yield daemon


@pytest.fixture
async def rest(daemon):
    async with httpx2.AsyncClient(base_url=f"{daemon.url}/api/v1", timeout=DEADLINE) as client:
        yield client


@pytest.fixture(params=["legacy", "auto"], ids=["handshake", "2026"])
def mode(request):
    return request.param
