import pytest

from tests.automation.receiver import receiving


@pytest.fixture
def receiver():
    with receiving() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def module_receiver():
    with receiving() as receiver:
        yield receiver
