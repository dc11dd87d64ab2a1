from contextlib import ExitStack, closing
from functools import cache

import pytest

from tests.automation.stored_agents.shop import CLASS_AGENT, MANIFEST, UserApi
from tests.support.daemon import Daemon, write_manifest


@pytest.fixture(scope="package")
def daemon(tmp_path_factory):
    with Daemon(write_manifest(tmp_path_factory.mktemp("stored"), MANIFEST, {"classy.py": CLASS_AGENT})) as daemon:
        yield daemon


@pytest.fixture(scope="package")
def as_user(daemon):
    with ExitStack() as stack:
        yield cache(lambda user, at=daemon: stack.enter_context(closing(UserApi(at, user))))


@pytest.fixture
def ann(as_user):
    return as_user("ann")
