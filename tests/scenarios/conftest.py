import json
from contextlib import ExitStack

import httpx2
import pytest

from tests.scenarios.backend import discover, manifest_of
from tests.scenarios.drivers.slack import with_slack
from tests.scenarios.stage import DRIVERS, Stage, is_on_a_backend, selected
from tests.support.daemon import DEADLINE, Daemon, write_manifest
from tests.support.replicas import replicas_for

BACKENDS = discover()


@pytest.hookimpl(tryfirst=True)  # before the marked tests are deselected
def pytest_collection_modifyitems(items):
    """Keep most pairs of a backend and a front for `--soak`."""
    for item in filter(is_on_a_backend, items):
        params = dict(item.callspec.params)
        backend = BACKENDS[params.pop("backend")]
        fronts = [value for value in params.values() if isinstance(value, str) and value in DRIVERS]
        if not backend.runs_by_default(item.originalname, fronts):
            item.add_marker(pytest.mark.soak)
        if reason := backend.lacks.get(item.originalname):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(params=BACKENDS)
def backend(request):
    return BACKENDS[request.param]


@pytest.fixture(scope="package")
def daemon(request, upstream, tmp_path_factory):
    folder = write_manifest(tmp_path_factory.mktemp("scenarios"), "").parent
    needed = {item.callspec.params["backend"] for item in selected(request.session)}
    with ExitStack() as stack:
        entries = [(BACKENDS[name], stack.enter_context(BACKENDS[name].define(folder))) for name in sorted(needed)]
        manifest = with_slack(manifest_of(entries))
        if request.config.option.postgres:
            yield stack.enter_context(replicas_for(folder, manifest, request.getfixturevalue("postgres")))
        else:
            yield stack.enter_context(Daemon(write_manifest(folder, json.dumps(manifest))))


@pytest.fixture(scope="package")
async def stage(daemon, upstream):
    async with httpx2.AsyncClient(base_url=f"{daemon.url}/api/v1", timeout=DEADLINE) as rest:
        stage = Stage(daemon, upstream, rest)
        yield stage
        await stage.disconnect()


@pytest.fixture(params=DRIVERS)
async def driver(request, stage):
    return await stage.driver(request.param)
