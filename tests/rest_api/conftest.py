from contextlib import closing

import pytest

from tests.rest_api.client import MANIFEST, Api
from tests.support.daemon import Daemon, write_manifest


@pytest.fixture(scope="package")
def api(tmp_path_factory, upstream):
    """One daemon for all the tests that do not kill theirs."""
    config = write_manifest(tmp_path_factory.mktemp("rest"), MANIFEST)
    with Daemon(config, "--protocol", "rest") as daemon, closing(Api(daemon)) as api:
        yield api
