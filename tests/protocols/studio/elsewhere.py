"""The browser's fixtures for a module in another folder, where async tests may follow it."""

import pytest

from tests.protocols.studio.conftest import launch_chromium, open_window, visit

__all__ = ["browser", "visit", "window"]


@pytest.fixture(scope="module")
def browser():
    yield from launch_chromium()


@pytest.fixture(scope="module")
def window(browser):
    return open_window(browser)
