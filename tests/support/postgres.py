"""A PostgreSQL server on loopback. The `postgres` fixture shares one; a test that stops it starts its own:

start_daemon(MANIFEST, "--db", postgres.new_database())
with Postgres() as own:
    own.stop(), own.start()
query(url, "SELECT count(*) FROM runs")
"""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import uuid
from pathlib import Path

from tests.support.daemon import DEADLINE, free_port, wait_until
from tests.support.folders import memory_folder
from tests.support.programs import require

_SETTINGS = {"listen_addresses": "127.0.0.1", "unix_socket_directories": "", "fsync": "off", "shared_buffers": "32MB"}


def query(url, statement, parameters=None):
    """Run one statement, and return its rows if it has any."""
    import psycopg  # here, so that a run of tests without PostgreSQL does not wait for it

    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, parameters)
        return cursor.fetchall() if cursor.description else []


def _programs():
    """The folder of the server's programs, which Debian keeps off the PATH."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    return Path(require(debian[-1] if debian else "initdb", "scripts/test installs PostgreSQL")).resolve().parent


def pgvector_programs():
    """The folder of the programs of a server that has pgvector."""
    folder = Path(os.environ.get("AGENTPOOL_TEST_PGVECTOR", "pgvector"), "bin")
    return Path(require(folder / "initdb", "scripts/test --soak installs PostgreSQL with pgvector")).parent


class Postgres:
    def __init__(self, programs=None, **settings):
        self.port = free_port()
        self._settings = {**_SETTINGS, **settings, "port": self.port}
        self._programs = programs or _programs()
        self._process = None

    def __enter__(self):
        # Not under pytest's folder, which only its owner can enter: PostgreSQL refuses to run as root.
        parent = memory_folder() if self._settings["fsync"] == "off" else None  # each database is some 300 files
        self._folder = Path(tempfile.mkdtemp(prefix="agentpool-postgres-", dir=parent))
        self._options = {"cwd": self._folder, "stdin": subprocess.DEVNULL}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(self._folder, nobody.pw_uid, nobody.pw_gid)
            self._options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        try:
            options = "--username=agentpool", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"
            command = [self._programs / "initdb", *options, "data"]
            done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, **self._options)
            assert done.returncode == 0, done.stderr
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop(crash=True)
        shutil.rmtree(self._folder)

    def url(self, database="postgres"):
        return f"postgresql://agentpool@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        """The URL of an empty one."""
        name = f"test_{uuid.uuid4().hex}"
        query(self.url(), f"CREATE DATABASE {name}")
        return self.url(name)

    def start(self):
        command = [self._programs / "postgres", "-D", "data", *(f"--{k}={v}" for k, v in self._settings.items())]
        with (self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, **self._options)
        wait_until(self._is_ready)

    def stop(self, *, crash=False):
        """Cut every connection. After a `crash`, the server has to recover from its log."""
        if self._process is not None:
            self._process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
            self._process.wait(DEADLINE)

    def _is_ready(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()
        probe = [self._programs / "pg_isready", "--quiet", "--dbname", self.url()]
        return subprocess.run(probe, timeout=DEADLINE).returncode == 0
