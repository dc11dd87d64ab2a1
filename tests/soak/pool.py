"""Three daemons on one database, their customers, and the faults that hit them."""

import http.client
import itertools
import json
import os
import random
import signal
import sqlite3
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from http import HTTPStatus
from pathlib import Path

from tests.soak import tools
from tests.soak.jobs import JOBS_PER_USER, carry_out, plan_job
from tests.soak.model import SoakModel
from tests.support.daemon import Daemon, write_manifest
from tests.support.postgres import query

MANIFEST = """
server: {auth: {custom: tools.who}}
limits: {budgets: {per_user: 0.1/month, per_workspace: 100000/month}}
agents:
  desk:
    model: &model
      identifier: openai:desk
      base_url: ${UPSTREAM_URL}
      price: {input: 0, output: 1000}
      max_tokens: 10
    tools: &tools [tools.pay, {import_path: tools.pay, name: gated, approver_role: finance}]
  clerk:
    model: {<<: *model, identifier: "openai:clerk"}
    tools: *tools
teams:
  relay: {mode: sequential, members: [desk, clerk]}
"""
DAEMONS = 3
FAULTS = {"kill": 40, "short freeze": 48, "long freeze": 12}
"""With their weights. A long freeze outlasts the heartbeat, so the daemon wakes to find its runs taken."""
SHORT_FREEZE = (0.1, 2)
LONG_FREEZE = {"sqlite": (16, 20), "postgres": (10, 14)}
MAX_CUSTOMERS = 10
"""Beyond this many, a daemon that has work is given no more, so that a slow machine builds up no backlog."""
SETTLE_TIME = 120
"""The seconds after the last fault within which every run must end."""


class SoakPool:
    def __init__(self, folder, seed, postgres=None):
        folder.mkdir(parents=True)
        self.folder = folder
        self.wakings = []
        """Each run that a daemon held through a long freeze, with the time at which the daemon woke."""
        self.kind = "postgres" if postgres else "sqlite"
        self.jobs = {}
        self.model = SoakModel(self.jobs)
        self.figures = Counter()
        self.errors = []
        self.daemons = []
        self._seed = seed
        self._db = postgres.new_database() if postgres else f"sqlite:///{folder}/soak.db"
        self._up = set()
        self._customers = set()
        self._give_up_at = float("inf")
        self._lock = threading.Lock()

    def __enter__(self):
        config = write_manifest(self.folder, MANIFEST, {"tools.py": Path(tools.__file__).read_text(encoding="utf-8")})
        args = "--db", self._db, "--protocol", "rest", "--protocol", "openai"
        with ExitStack() as stack:
            env = {"UPSTREAM_URL": stack.enter_context(self.model).url}
            self.daemons = [
                stack.enter_context(Daemon(config, *args, env=env, allow_traceback=True)) for _ in range(DAEMONS)
            ]
            self._up.update(self.daemons)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._give_up_at = 0
        self._stack.close()

    def inflict(self, number, is_over):
        """Give one daemon work and then a fault, over and over."""
        daemon, chance = self.daemons[number], random.Random(f"{self._seed} faults {number}")
        names = (f"job-{number}-{n}" for n in itertools.count())
        while not is_over():
            if len(self._customers) < MAX_CUSTOMERS or not self._running_in(daemon.pid):
                self._add_job(next(names), daemon)
            time.sleep(chance.uniform(0.1, 2))
            (fault,) = chance.choices(list(FAULTS), list(FAULTS.values()))
            seconds = chance.uniform(*LONG_FREEZE[self.kind] if fault == "long freeze" else SHORT_FREEZE)
            if self._running_in(daemon.pid):
                self._hit(daemon, fault, seconds)

    def settle(self):
        """Wait for the customers, and for the runs that they have left."""
        self._give_up_at = time.monotonic() + SETTLE_TIME
        while self._customers or self.query("SELECT id FROM runs WHERE ended_at IS NULL"):
            if time.monotonic() > self._give_up_at:
                break
            time.sleep(0.5)
        self._give_up_at = time.monotonic() + SETTLE_TIME

    def spawn(self, work, *args):
        def run():
            try:
                work(*args)
            except Exception as error:
                self.errors.append(f"a customer failed: {error!r}")
            finally:
                self._customers.remove(thread)

        thread = threading.Thread(target=run, daemon=True)
        self._customers.add(thread)
        thread.start()

    def call(self, user, path, body=None, *, key=None, via=None):
        """Repeat a REST request, as a load balancer's client would, until a daemon gives something other than 503."""
        while time.monotonic() < self._give_up_at:
            daemon = via or random.choice([*self._up] or self.daemons)
            status, reply = self.send(daemon, user, f"/api/v1{path}", body, {"idempotency-key": key} if key else {})
            if status not in (None, HTTPStatus.SERVICE_UNAVAILABLE):
                return status, reply
            via = None
            time.sleep(0.3)
        raise TimeoutError(f"no answer to {path} {body}")

    def send(self, daemon, user, path, body, headers, timeout=8):
        """One try. The status is None if no whole response came."""
        headers = {"authorization": f"Bearer {user}", "content-type": "application/json", **headers}
        connection = http.client.HTTPConnection("127.0.0.1", daemon.port, timeout=timeout)
        with closing(connection), suppress(OSError, http.client.HTTPException):
            connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
            response = connection.getresponse()
            text = response.read().decode()
            return response.status, json.loads(text) if "json" in response.getheader("content-type", "") else text
        return None, None

    def query(self, statement):
        if self.kind == "postgres":
            return query(self._db, statement)
        with closing(sqlite3.connect(f"{self.folder.as_uri()}/soak.db?mode=ro", uri=True, timeout=1)) as connection:
            return connection.execute(statement).fetchall()

    def _add_job(self, name, daemon):
        """Users follow one another in the whole pool, so that all its daemons spend from one budget."""
        job = plan_job(random.Random(f"{self._seed} {name}"), name, f"user-{len(self.jobs) // JOBS_PER_USER}")
        self.jobs.update({each.name: each for each in (job, job.passer) if each})
        self.spawn(carry_out, self, job, daemon)

    def _hit(self, daemon, fault, seconds):
        self._up.remove(daemon)
        pid = daemon.pid
        os.kill(pid, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        try:
            running = self._running_in(pid)
            with self._lock, (self.folder / "faults.txt").open("a", encoding="utf-8") as file:
                self.figures[fault if running else "faults on an idle daemon, not counted"] += 1
                print(time.time(), fault, pid, *running, file=file)
            if fault != "kill":
                time.sleep(seconds)
            if fault == "long freeze":
                self.wakings += [(run_id, time.time()) for run_id in running]
        finally:
            if fault != "kill":
                os.kill(pid, signal.SIGCONT)
        if fault == "kill":
            daemon.restart()
        self._up.add(daemon)

    def _running_in(self, pid):
        owned = f"runs JOIN processes ON processes.id = process_id WHERE pid = {pid}"
        with suppress(sqlite3.OperationalError):  # the daemon froze while it held a lock that readers need
            return [run_id for (run_id,) in self.query(f"SELECT runs.id FROM {owned} AND status = 'running'")]
        return []
