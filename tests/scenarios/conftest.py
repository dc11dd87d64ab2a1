import httpx2
import pytest

pytest.register_assert_rewrite("tests.scenarios.stage", "tests.scenarios.drivers")

from tests.scenarios.backends import BACKENDS  # noqa: E402
from tests.scenarios.stage import DRIVERS, Stage  # noqa: E402
from tests.support.daemon import DEADLINE, Daemon, write_manifest  # noqa: E402


@pytest.fixture(scope="package", params=BACKENDS)
def backend(request):
    return BACKENDS[request.param]


@pytest.fixture(scope="package")
async def stage(backend, upstream, tmp_path_factory):
    with Daemon(write_manifest(tmp_path_factory.mktemp("scenarios"), backend.manifest, backend.files)) as daemon:
        async with httpx2.AsyncClient(base_url=f"{daemon.url}/api/v1", timeout=DEADLINE) as rest:
            stage = Stage(daemon, upstream, rest)
            yield stage
            await stage.disconnect()


@pytest.fixture(params=DRIVERS)
async def driver(request, stage):
    return await stage.driver(request.param)
