"""libpq's URLs, and a connection pooler."""

import os
import subprocess
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import quote

import psycopg
import pytest

from agentpool import AgentPool
from agentpool.errors import InvalidRequest, Unavailable
from tests.rest_api.client import Api
from tests.support.daemon import DEADLINE, free_port, wait_until
from tests.support.folders import socket_folder
from tests.support.postgres import Postgres, query
from tests.support.programs import require
from tests.support.runs import LOCAL

pytestmark = pytest.mark.slow

MANIFEST = "agents: {desk: {model: {rules: [{reply: Hello}]}}}"


@pytest.fixture(scope="module")
def server():
    with tempfile.TemporaryDirectory(dir=socket_folder()) as sockets:
        Path(sockets).chmod(0o777)
        with Postgres(unix_socket_directories=sockets) as server:
            query(server.url(), "CREATE DATABASE agentpool")
            yield server, sockets


@pytest.fixture(
    params=[
        "postgresql://agentpool:very-secret@127.0.0.1:{closed},127.0.0.1:{port}/{name}?target_session_attrs=primary",
        "postgres://agentpool:very-secret@{escaped}:{port}/{name}",
        "postgresql:///{name}?host={sockets}&port={port}&user=agentpool",
        "postgresql://agentpool@/{name}?host={sockets}/none,127.0.0.1&port={port}",
        "postgresql://agentpool@127.0.0.1:{port}",
    ],
    ids=["failover", "socket", "options", "socket-or-host", "no-name"],
)
def urls(request, server):
    """A new database's URL in one of libpq's forms, and in the plain form."""
    postgres, sockets = server
    name, where = postgres.new_database().rpartition("/")[2], {"sockets": sockets, "escaped": quote(sockets, safe="")}
    url = request.param.format(closed=free_port(), port=postgres.port, name=name, **where)
    return url, postgres.url(name if "{name}" in request.param else "agentpool")


@pytest.mark.sample(size=2)
async def test_a_pool_opens_each_form_of_url(urls):
    url, plain = urls
    async with AgentPool(db=url) as pool:
        session = await pool.service.sessions.create(LOCAL)
        assert "very-secret" not in pool.get_context().storage.location
    assert query(plain, "SELECT id FROM sessions") == [(session.id,)]
    query(plain, "DELETE FROM sessions")


@pytest.mark.soak
def test_a_daemon_serves_from_each_form_of_url(start_daemon, server, urls):
    url, plain = urls
    daemon = start_daemon(MANIFEST, "--protocol", "rest", "--db", url)
    with closing(Api(daemon)) as api:
        assert api.invoke("Hi")["output"] == "Hello"
    assert query(plain, "SELECT count(*) FROM runs") == [(1,)]
    assert wait_until(lambda: f"{server[0].port}" in daemon.log) and "very-secret" not in daemon.log


@pytest.mark.parametrize("url", ["postgresql://a:very-secret@one:x,two:5/db", "postgresql://a:very-secret@[::1,b:x/db"])
def test_a_malformed_url_is_refused_without_its_password(url):
    with pytest.raises(InvalidRequest, match="database's URL") as refused:
        AgentPool(db=url)
    assert "very-secret" not in str(refused.value)


@contextmanager
def pgbouncer(folder, postgres, mode):
    program, port = require("pgbouncer", "scripts/test installs it"), free_port()
    (config := folder / "pgbouncer.ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=agentpool\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        f"auth_type = any\npool_mode = {mode}\n"
    )
    url = postgres.new_database().replace(f":{postgres.port}/", f":{port}/")

    def is_ready():
        try:
            return query(url, "SELECT 1")
        except psycopg.OperationalError:
            return False

    process = subprocess.Popen([program, "--quiet", *(["--user=nobody"] * (os.geteuid() == 0)), config])
    try:
        wait_until(is_ready)
        yield url
    finally:
        process.terminate()
        process.wait(DEADLINE)


async def test_a_pooler_in_transaction_mode_is_named(tmp_path, server, monkeypatch):
    monkeypatch.setattr("agentpool.store.postgres.connections.PROBE_TIMEOUT", 0.2)
    with pgbouncer(tmp_path, server[0], "transaction") as url, pytest.raises(Unavailable, match=r"PgBouncer.*session"):
        await AgentPool(db=url).__aenter__()


async def test_a_pool_opens_behind_a_pooler_in_session_mode(tmp_path, server):
    with pgbouncer(tmp_path, server[0], "session") as url:
        async with AgentPool(db=url) as pool:
            session = await pool.service.sessions.create(LOCAL)
        assert query(url, "SELECT id FROM sessions") == [(session.id,)]


@pytest.mark.soak
def test_a_daemon_serves_behind_a_pooler_in_session_mode(tmp_path, start_daemon, server):
    with pgbouncer(tmp_path, server[0], "session") as url:
        daemon = start_daemon(MANIFEST, "--protocol", "rest", "--db", url)
        with closing(Api(daemon)) as api:
            assert [api.invoke("Hi")["output"] for _ in range(8)] == ["Hello"] * 8
        daemon.terminate()
