"""What stands behind the protocols. All backends share one daemon, which holds only those that a test run selects.

To add one, add a module to `backends/` with a table of its variants:

    @contextmanager
    def remote(folder):
        with serve_a_remote_agent(folder) as url:
            yield {"type": "a2a", "url": url}

    BACKENDS = {"remote-a2a": Backend(remote)}

Each key names the agent in the manifest, and its tests: `pytest tests/scenarios -k remote-a2a`.

`--soak` runs every scenario of every backend on every front. Without it the native agent runs each scenario on the
fronts that the scenario names. Each other backend runs each scenario on one of `MAIN_FRONTS`, which differs among
backends.
"""

import importlib
import pkgutil
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import yaml

from tests.scenarios import backends
from tests.support.daemon import QUICK_RESILIENCE

MAIN_FRONTS = ("chat-streamed", "acp", "a2a-jsonrpc")


@dataclass(frozen=True)
class Backend:
    define: Callable
    """A context manager of the daemon's folder, where it may put files, that gives the agent's entry in the manifest.

    The agent asks the model `desk` at `UPSTREAM_URL`, and has `find_order` and a gated `refund` from that folder's
    `shop.py`. The context outlives restarts of the daemon.
    """
    on_every_front: bool = False
    """Even without `--soak`."""
    soak: bool = False
    """It runs only with `--soak`."""
    lacks: Mapping[str, str] = field(default_factory=dict)
    """Why a test cannot hold for this kind of node, by the test's name. It is reported as skipped."""
    agent: str = ""

    @property
    def sequence(self):
        """The agent, and then a member on the model `clerk`."""
        return f"{self.agent}-relay"

    @property
    def parallel(self):
        """The same two members, side by side."""
        return f"{self.agent}-panel"

    def runs_by_default(self, test, fronts):
        """`fronts` are those that the case names: none, one, or two of which the second answers the first."""
        if self.soak or self.on_every_front:
            return not self.soak
        if not fronts:  # it goes through all of them, so one node that keeps its own history stands for the others
            return self.agent == "remote-sdk"
        start = zlib.crc32(f"{self.agent} {test}".encode()) % len(MAIN_FRONTS)
        return tuple(fronts) == (MAIN_FRONTS * 2)[start : start + len(fronts)]


def model(name):
    return {"identifier": f"openai:{name}", "base_url": "${UPSTREAM_URL}", "api_key": "unused"}


PORTER = {
    "model": model("desk"),
    "system_prompt": "Carry things.",
    "tools": [
        *("shop.find_order", "shop.slow_async", "shop.garbled"),
        {"import_path": "shop.refund", "requires_confirmation": True},
    ],
}
"""A native agent, for the cases that need no backend."""

HANDING_OVER = {
    "reception": {"model": model("desk"), "handoffs": ["billing"]},
    "billing": {
        "model": model("billing"),
        "handoffs": ["reception"],
        "tools": [
            {"import_path": "shop.refund", "requires_confirmation": True},
            {"import_path": "shop.refund", "name": "pay"},
        ],
    },
}


def manifest_of(entries):
    """The manifest that holds each of these pairs of a backend and its entry."""
    teams = {
        team: {"mode": mode, "members": [backend.agent, "clerk"]}
        for backend, _ in entries
        for team, mode in ((backend.sequence, "sequential"), (backend.parallel, "parallel"))
    }
    agents = {backend.agent: entry for backend, entry in entries} | {"porter": PORTER} | HANDING_OVER
    agents["usher"] = {"model": model("clerk"), "handoffs": [backend.agent for backend, _ in entries]}
    settings = {"server": {"drain_timeout": 0}, **yaml.safe_load(QUICK_RESILIENCE)}
    return {**settings, "agents": {**agents, "clerk": {"model": model("clerk")}}, "teams": teams}


def discover():
    """The variants of every module in `backends/`, by name."""
    names = [f"{backends.__name__}.{module.name}" for module in pkgutil.iter_modules(backends.__path__)]
    tables = [importlib.import_module(name).BACKENDS for name in names]
    return {name: replace(backend, agent=name) for table in tables for name, backend in table.items()}
