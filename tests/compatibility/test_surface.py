import inspect
import re
from importlib import import_module

import pytest

from tests.compatibility import surface


@pytest.fixture(scope="module")
def current():
    return surface.current()


def test_nothing_public_is_removed(current):
    removed = sorted(surface.recorded() - current)
    assert not removed, "Users rely on these. Put them back:\n" + "\n".join(removed)


def test_all_that_is_public_is_recorded(current):
    added = sorted(current - surface.recorded())
    assert not added, "To keep these for good, run: .venv/bin/python -m tests.compatibility.surface\n" + "\n".join(
        added
    )


def test_the_manual_names_exactly_what_is_public():
    section = surface.MANUAL.read_text(encoding="utf-8").partition("## What is public")[2]
    modules = [import_module(name) for name in surface.MODULES if name != "agentpool.events"]
    public = {name: getattr(module, name) for module in modules for name in module.__all__}
    assert public.keys() <= set(re.findall(r"`(\w+)`", section))
    assert surface.documented().keys() == {name for name, thing in public.items() if inspect.isclass(thing)}
