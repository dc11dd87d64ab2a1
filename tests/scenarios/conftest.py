import json
from contextlib import ExitStack

import httpx2
import pytest

pytest.register_assert_rewrite("tests.scenarios.stage", "tests.scenarios.drivers")

from tests.scenarios.backend import discover, manifest_of  # noqa: E402
from tests.scenarios.stage import DRIVERS, Stage, is_on_a_backend, selected  # noqa: E402
from tests.support.daemon import DEADLINE, Daemon, write_manifest  # noqa: E402

BACKENDS = discover()


def pytest_collection_modifyitems(items):
    """Leave out the pairs of a backend and a front that are not worth their time."""
    left_out = set()
    for item in filter(is_on_a_backend, items):
        params = dict(item.callspec.params)
        backend = BACKENDS[params.pop("backend")]
        if not backend.runs(item.originalname, [name for name in DRIVERS if name in params.values()]):
            left_out.add(item)
        elif reason := backend.lacks.get(item.originalname):
            item.add_marker(pytest.mark.skip(reason=reason))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(params=BACKENDS)
def backend(request):
    return BACKENDS[request.param]


@pytest.fixture(scope="package")
def daemon(request, upstream, tmp_path_factory):
    folder = write_manifest(tmp_path_factory.mktemp("scenarios"), "").parent
    needed = {item.callspec.params["backend"] for item in selected(request.session)}
    with ExitStack() as stack:
        entries = [(BACKENDS[name], stack.enter_context(BACKENDS[name].define(folder))) for name in sorted(needed)]
        yield stack.enter_context(Daemon(write_manifest(folder, json.dumps(manifest_of(entries)))))


@pytest.fixture(scope="package")
async def stage(daemon, upstream):
    async with httpx2.AsyncClient(base_url=f"{daemon.url}/api/v1", timeout=DEADLINE) as rest:
        stage = Stage(daemon, upstream, rest)
        yield stage
        await stage.disconnect()


@pytest.fixture(params=DRIVERS)
async def driver(request, stage):
    return await stage.driver(request.param)
