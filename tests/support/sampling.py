"""The `sample` marker, which runs a part of a matrix by default and the whole of it with `--soak`:

    @pytest.mark.sample("api")               each case of the other parameters, on one API
    @pytest.mark.sample("driver", size=3)    the same, on three drivers
    @pytest.mark.sample(size=4)              four of the test's cases

The choice depends only on the test's name and its cases, and rotates among them. So every run makes the same choice,
and a module that sets the marker as its `pytestmark` uses every value. A test without the named parameters runs whole.
"""

import zlib
from collections import defaultdict

import pytest


def mark_the_rest_as_soak(items):
    tests = defaultdict(lambda: defaultdict(list))
    for item in items:
        marker = item.get_closest_marker("sample")
        if marker and hasattr(item, "callspec") and not item.get_closest_marker("soak"):
            params = item.callspec.params
            others = tuple(id(params[name]) for name in params if marker.args and name not in marker.args)
            tests[item.path, item.originalname, marker.kwargs.get("size", 1)][others].append(item)
    for (_, name, size), rows in tests.items():
        for start, cases in enumerate(rows.values(), zlib.crc32(name.encode())):
            chosen = {(start + step * len(cases) // size) % len(cases) for step in range(size)}
            for index, item in enumerate(cases):
                if index not in chosen:
                    item.add_marker(pytest.mark.soak)
