import pytest

from tests.automation.receiver import receiving


@pytest.fixture
def receiver():
    with receiving() as receiver:
        yield receiver


@pytest.fixture(params=["sqlite", "postgresql"])
def db(request, tmp_path):
    """The URL of a new database, for several pools to share."""
    is_file = request.param == "sqlite"
    return f"sqlite:///{tmp_path}/a.db" if is_file else request.getfixturevalue("postgres").new_database()


@pytest.fixture(scope="module")
def module_receiver():
    with receiving() as receiver:
        yield receiver
