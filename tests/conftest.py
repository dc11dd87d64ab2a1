"""Fixtures and markers for every test. The modules of `tests/support/` describe what the fixtures give."""

import gc
import inspect
import os
import shutil
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from sqlalchemy import create_mock_engine
from xdist.scheduler import LoadFileScheduling

from agentpool.manifest import imports
from agentpool.store import schema
from tests.support.daemon import FORKS, QUIET, Daemon, write_manifest
from tests.support.folders import memory_folder
from tests.support.postgres import Postgres
from tests.support.programs import NODE_FOLDER, require, run_node
from tests.support.sampling import mark_the_rest_as_soak
from tests.support.upstream import Upstream

os.environ.update(QUIET)  # now, since some libraries read it as another conftest imports them
if "--soak" in sys.argv:  # for code that is imported before the options are parsed, also in workers
    os.environ["AGENTPOOL_TEST_SOAK"] = "1"

# Here, because one folder's tests may import another's client before that folder's conftest is read.
pytest.register_assert_rewrite(
    "tests.protocols.a2a.client",
    "tests.protocols.agui.client",
    "tests.protocols.opencode.client",
    "tests.protocols.vercel.client",
    "tests.properties.streams",
    "tests.scenarios.drivers",
    "tests.scenarios.stage",
)
gc.set_threshold(50_000, 20, 20)  # collecting imports every SDK, and the collector would walk them again and again


PROCESS_FIXTURES = {"start_daemon", "start_module_daemon", "daemon", "api", "editor", "postgres", "node", "stage"}
"""A test that uses one of these starts other processes, and so counts as slow."""
SLOW_FOLDERS = {"adapters/acp", "deploy", "protocols/acp", "protocols/studio", "replicas", "scenarios", "soak"}
"""Nearly all their tests start processes. `--quick` does not even collect them, which saves seconds of imports."""


class _WholeFolders(LoadFileScheduling):
    """Gives a worker whole folders, whose files share daemons, browsers and the libraries that they import late."""

    LONGEST = ("scenarios", "protocols/studio", "adapters/acp", "store", "tools", "automation", "protocols/acp", "cli")
    """These start first. The others follow by their number of tests."""

    def _split_scope(self, nodeid):
        return nodeid.partition("::")[0].rpartition("/")[0].removeprefix("tests/")

    def _assign_work_unit(self, node):
        if waiting := [folder for folder in self.LONGEST if folder in self.workqueue]:
            self.workqueue.move_to_end(waiting[0], last=False)
        super()._assign_work_unit(node)


def pytest_xdist_setupnodes():
    FORKS.listen()  # one for all workers, which does its imports while they collect


def pytest_xdist_make_scheduler(config, log):
    """Single files are the unit with `--soak`, and when paths are given: one folder would then take longest."""
    by_folder = config.args_source != pytest.Config.ArgsSource.ARGS and not config.option.soak
    return _WholeFolders(config, log) if by_folder else None


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the tests marked slow")
    parser.addoption("--soak", action="store_true", help="also run the tests marked soak")
    parser.addoption("--real-model", action="store_true", help="also run the tests marked real_model")
    parser.addoption("--postgres", action="store_true", help="run the scenarios on two replicas behind nginx")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out by --quick")
    config.addinivalue_line("markers", "soak: too costly for every run, and runs only with --soak")
    config.addinivalue_line("markers", "sample(*names, size=1): without --soak, only a part of the cases runs")
    config.addinivalue_line("markers", "real_model: needs a real model, and runs only with --real-model")
    if not (config.option.soak or config.option.real_model):  # those install packages and download models
        # Each HTTP client would take 30 ms to load the system's certificate authorities. This folder holds none.
        os.environ.pop("SSL_CERT_FILE", None)
        os.environ["SSL_CERT_DIR"] = str(Path(__file__).parent)
        if folder := memory_folder():  # most tests create a database, and would wait for the disk to sync it
            os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", str(folder))


def pytest_ignore_collect(collection_path, config):
    is_slow = collection_path.as_posix().rpartition("/tests/")[2] in SLOW_FOLDERS
    return True if config.option.quick and is_slow else None


def _further_cases(items):
    """Each async test's second and later cases in the default run. Most of those open a pool, in 0.1 s."""
    seen = set()
    for item in items:
        if inspect.iscoroutinefunction(item.function) and not item.get_closest_marker("soak"):
            if item.function in seen:
                yield item
            seen.add(item.function)


def pytest_collection_modifyitems(config, items):
    mark_the_rest_as_soak(items)
    starting_processes = [item for item in items if not PROCESS_FIXTURES.isdisjoint(item.fixturenames)]
    for item in (*starting_processes, *_further_cases(items)):
        item.add_marker(pytest.mark.slow)
    left_out = {"slow": config.option.quick, "soak": not config.option.soak, "real_model": not config.option.real_model}
    deselected = {item for item in items if any(left_out.get(marker.name) for marker in item.iter_markers())}
    config.hook.pytest_deselected(items=list(deselected))
    items[:] = [item for item in items if item not in deselected]


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session", autouse=True)
def upstream():
    """The scripted provider. `UPSTREAM_URL` names it, in this process and in those that tests start."""
    with Upstream() as upstream, pytest.MonkeyPatch.context() as patch:
        patch.setenv("UPSTREAM_URL", upstream.url)
        yield upstream


@pytest.fixture(scope="session", autouse=True)
def _compile_the_schema_once():
    """Each new SQLite database of this process would spend 15 ms on compiling the same statements."""
    create_all, statements = schema.metadata.create_all, []
    recorder = create_mock_engine("sqlite://", lambda ddl, *_: statements.append(str(ddl.compile(recorder))))
    create_all(recorder, checkfirst=False)

    def create(connection, **options):
        if connection.dialect.name == "sqlite":
            for statement in statements:
                connection.exec_driver_sql(statement)
        else:
            create_all(connection, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schema.metadata, "create_all", create)
        yield


@pytest.fixture(scope="session", autouse=True)
def _remove_temporary_files(request, tmp_path_factory):
    """They may lie in memory, so they are kept only after a failure."""
    yield
    if not request.session.testsfailed:
        shutil.rmtree(tmp_path_factory.getbasetemp(), ignore_errors=True)


@contextmanager
def _forgetting_manifest_folders():
    """A process keeps every manifest's folder importable, and each one makes the import of a tool slower."""
    earlier = set(imports._appended)
    yield
    added = imports._appended - earlier
    for folder in added:
        imports._park_modules(folder, {entry.stem for entry in folder.glob("*")})
        del imports._parked[folder]
        sys.path_importer_cache.pop(str(folder), None)
    sys.path[:] = [entry for entry in sys.path if Path(entry) not in added]
    imports._appended.difference_update(added)


@pytest.fixture(scope="module", autouse=True)
def _forget_the_modules_folders():
    with _forgetting_manifest_folders():
        yield


@pytest.fixture(autouse=True)
def _forget_the_tests_folders():
    with _forgetting_manifest_folders():
        yield


@contextmanager
def _daemons(tmp_path_factory):
    def start(manifest, *args, files=None, **options):
        """Serve a manifest: text, which gets a new folder, or a path, such as another daemon's `config`."""
        if not isinstance(manifest, Path):
            manifest = write_manifest(tmp_path_factory.mktemp("daemon"), manifest, files)
        return stack.enter_context(Daemon(manifest, *args, **options))

    with ExitStack() as stack:
        yield start


@pytest.fixture
def start_daemon(tmp_path_factory):
    """Starts daemons that are stopped after the test."""
    with _daemons(tmp_path_factory) as start:
        yield start


@pytest.fixture(scope="module")
def start_module_daemon(tmp_path_factory):
    """Starts daemons that are stopped after the module's last test."""
    with _daemons(tmp_path_factory) as start:
        yield start


@pytest.fixture(scope="session")
def postgres():
    """A server that all tests share. Each makes its own `postgres.new_database()`."""
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def node():
    """Runs a script of `tests/support/node/`: `node("client.mjs", daemon.url).stdout`."""
    require(NODE_FOLDER / "node_modules" / ".bin" / "conformance", "scripts/test installs the npm clients")
    return run_node
