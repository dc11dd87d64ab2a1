"""Writes this release's database into `databases/`: `.venv/bin/python -m tests.compatibility.database`.

The file is named after the version. Once that is released, its file is never written again.
"""

import os
import sqlite3
import tempfile
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

from tests.compatibility.customers import fill_shop, serving_shop
from tests.rest_api.client import Api
from tests.support.daemon import Daemon, write_manifest
from tests.support.upstream import Upstream

FOLDER = Path(__file__).with_name("databases")
STORED_AGENT = {"name": "greeter", "model": "house", "system_prompt": "Be brief.", "description": "Says hello."}


def manifest_in(folder):
    return write_manifest(folder, (FOLDER / "agents.yml").read_text(encoding="utf-8"))


def fill(api):
    finished = api.invoke("Where is order 7?", session_id="finished")
    api.post("/feedback", 201, run_id=finished["run_id"], rating=4, comment="Schön", correction="It left today.")
    api.post("/agents", 201, **STORED_AGENT)
    api.invoke("The kettle leaks", 202, agent="support", session_id="waiting")


def write(target):
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "pool.db")
        daemon = Daemon(manifest_in(Path(folder)), "--protocol", "rest", "--db", f"sqlite:///{source}")
        with daemon, closing(Api(daemon)) as api:
            fill(api)
        with serving_shop(Path(folder, "shop"), source) as admin:
            fill_shop(admin)
        target.unlink(missing_ok=True)
        with closing(sqlite3.connect(source)) as connection:
            connection.execute("PRAGMA page_size = 1024")  # most pages are nearly empty
            connection.execute("VACUUM INTO ?", [str(target)])


if __name__ == "__main__":
    with Upstream() as upstream:
        os.environ["UPSTREAM_URL"] = upstream.url
        write(FOLDER / f"{version('agentpool')}.db")
