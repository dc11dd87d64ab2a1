"""Remote agents: on the official A2A SDK, on pydantic-ai's AG-UI adapter, and behind another agentpool."""

import json
import os
from contextlib import ExitStack, contextmanager
from functools import partial

from tests.adapters.remote.servers import desk_app, served
from tests.scenarios.backend import Backend, model
from tests.scenarios.backends.native import TOOLS
from tests.support.daemon import Daemon

QUICK = {"retry": {"attempts": 1}, "circuit_breaker": {"failures": 1_000_000}}
ADDRESS = {"a2a": "url", "agui": "endpoint"}

_daemons = {}


@contextmanager
def foreign(protocol, folder):
    with served(partial(desk_app, folder, os.environ["UPSTREAM_URL"])) as url:
        yield {"type": protocol, ADDRESS[protocol]: f"{url}/{protocol}"}


@contextmanager
def own(protocol, folder):
    """One daemon serves both protocols."""
    with ExitStack() as stack:
        if folder not in _daemons:
            manifest = {"agents": {"desk": {"model": model("desk"), "tools": TOOLS}}, "resilience": QUICK}
            (folder / "remote.yml").write_text(json.dumps(manifest), encoding="utf-8")
            protocols = "--protocol", "a2a", "--protocol", "agui"
            _daemons[folder] = stack.enter_context(Daemon(folder / "remote.yml", *protocols))
        yield {"type": protocol, ADDRESS[protocol]: f"{_daemons[folder].url}/{protocol}/desk"}


BACKENDS = {
    "remote-sdk": Backend(partial(foreign, "a2a")),
    "remote-adapter": Backend(partial(foreign, "agui")),
    "remote-pool-tasks": Backend(partial(own, "a2a"), soak=True),
    "remote-pool-threads": Backend(partial(own, "agui"), soak=True),
}
