"""Real replicas behind nginx, with the configuration in `deploy/`. Together they can stand in for a `Daemon`:

with Replicas(write_manifest(folder, MANIFEST), postgres.new_database()) as replicas:
    replicas.url, .port, .folder, .config, .db
    replicas[0].kill(), replicas.owner_of(run_id)
"""

import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.daemon import DEADLINE, Daemon, free_port, is_listening, wait_until, write_manifest
from tests.support.postgres import query
from tests.support.programs import require

SITE = Path(__file__).parents[2] / "deploy" / "nginx.conf"


@contextmanager
def nginx(folder, ports, *, transparent=False):
    """Give its port. A `transparent` one does not say that it is there, so that callers stay the local user."""
    program = require("/usr/sbin/nginx" if Path("/usr/sbin/nginx").exists() else "nginx", "scripts/test installs it")
    port = free_port()
    site = SITE.read_text(encoding="utf-8").replace("listen 8080;", f"listen 127.0.0.1:{port};")
    site = re.sub(r"server agentpool:8000(.*;)", " ".join(rf"server 127.0.0.1:{p}\1" for p in ports), site)
    if transparent:
        site = re.sub(r"proxy_set_header X-Forwarded.*", "", site)
    paths = " ".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    main = f"{'user root;' if os.geteuid() == 0 else ''} daemon off; pid nginx.pid; events {{}}"
    (folder := folder / f"nginx-{port}").mkdir()
    (folder / "nginx.conf").write_text(f"{main}\nhttp {{ access_log off; {paths}\n{site}}}", encoding="utf-8")
    with subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "error.log"]) as process:
        try:
            wait_until(lambda: process.poll() is not None or is_listening(port))
            assert process.poll() is None, (folder / "error.log").read_text()
            yield port
        finally:
            process.terminate()
            process.wait(DEADLINE)


class Replicas:
    def __init__(self, config, db, *args, count=2, transparent=False, **options):
        self.config, self.folder, self.db = config, config.parent, db
        self._daemons = [Daemon(config, "--db", db, *args, **options) for _ in range(count)]
        self._transparent = transparent

    def __enter__(self):
        with ExitStack() as stack:
            self._together(stack.enter_context)
            ports = [daemon.port for daemon in self]
            self.port = stack.enter_context(nginx(self.folder, ports, transparent=self._transparent))
            self.url = f"http://127.0.0.1:{self.port}"
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        with self._stack:
            self._together(Daemon.terminate)

    def __getitem__(self, index):
        return self._daemons[index]

    def owner_of(self, run_id):
        """The replica that holds a run, or None."""
        held = "SELECT pid FROM processes JOIN runs ON processes.id = process_id WHERE runs.id = %s"
        found = query(self.db, held, [run_id])
        return next((daemon for daemon in self if (daemon.pid,) in found), None)

    def kill(self):
        self._together(Daemon.kill)

    def restart(self):
        self._together(Daemon.restart)

    def _together(self, action):
        with ThreadPoolExecutor() as threads:
            list(threads.map(action, self._daemons))


def replicas_for(folder, manifest, postgres):
    """Two that clients cannot tell from one local daemon. The manifest names the database, for an editor's process."""
    db = postgres.new_database()
    return Replicas(write_manifest(folder, json.dumps({**manifest, "storage": {"url": db}})), db, transparent=True)
