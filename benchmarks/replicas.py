"""Measures replicas on PostgreSQL, and works out what limits fifty of them.

It starts its own server on loopback, with fsync on, and takes about two minutes. Exits 1 if four replicas of a distant
database complete fewer than three times the runs of one.
"""

from __future__ import annotations

import asyncio
import itertools
import json
import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import harness
import load_client
import psutil
import psycopg
from connection import Connection, fetch
from harness import Server
from load_client import Load, Reply

sys.path.append(str(harness.HERE.parent))

from tests.support.postgres import Postgres

SHORT = Load(0, tokens=20, requests=10, concurrency=1)
MANY_CALLERS = 16
PACED = Load(0, tokens=100, delay_ms=20)
PACED_RUNS = 4
SECONDS = 4
"""How long each load lasts."""
FLEET = 50
LATENCY_MS = 5
MIN_SPEEDUP = 3
FREEZES = 10


class Cost(NamedTuple):
    commits: float
    log_kib: float
    database_ms: float
    bystander_ms: float
    """The CPU time of a replica that only receives notifications of the work."""


class Gauges:
    """Reads PostgreSQL's counters and clocks."""

    def __init__(self, connection: psycopg.Connection[Any], bystander: Server) -> None:
        self.pid = connection.info.backend_pid
        """The process of PostgreSQL that answers these gauges."""
        self._connection = connection
        self._bystander = bystander
        self._postmaster = psutil.Process(self.pid).ppid()

    def measure_cost(self, replica: Server, callers: int, load: Load = SHORT) -> tuple[float, Cost]:
        """The runs per second, and the cost per second."""
        before, clocks = self._counters(), self.clocks()
        rate = runs_per_second([replica], callers, load)
        database = self.database_seconds(clocks)
        seconds, bystander, commits, log = (new - old for new, old in zip(self._counters(), before, strict=True))
        return rate, Cost(*(total / seconds for total in (commits, log / 1024, database * 1000, bystander * 1000)))

    def locked_ms(self, replica: Server, callers: int) -> float:
        """How long a run holds the lock under which PostgreSQL queues notifications, which all replicas share."""
        held = "SELECT EXISTS (SELECT FROM pg_locks WHERE granted AND locktype = 'object' AND objid = 0)"
        rate, share = self.sample(held, 0.005, lambda: runs_per_second([replica], callers))
        return share / rate * 1000

    def sample(self, statement: str, interval: float, load: Callable[[], float]) -> tuple[float, float]:
        """The result of a load, and the mean of a query's value meanwhile. Sampling slows the work a little."""
        samples: list[float] = []
        with ThreadPoolExecutor() as threads:
            result = threads.submit(load)
            while not wait([result], timeout=interval).done:
                samples.append(self._row(statement)[0])
        return result.result(), statistics.mean(samples)

    def database_seconds(self, since: dict[int, float]) -> float:
        """PostgreSQL's CPU time since a reading of `clocks`, without that of these gauges' own queries."""
        return sum(now - since.get(pid, 0) for pid, now in self.clocks().items() if pid != self.pid)

    def has_open_write(self) -> bool:
        return self._row("SELECT EXISTS (SELECT FROM pg_stat_activity WHERE backend_xid IS NOT NULL)")[0]

    def connections(self) -> int:
        others = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
        return self._row(f"{others} AND backend_type = 'client backend'")[0]

    def _counters(self) -> tuple[float, ...]:
        commits, log = self._row(
            "SELECT txid_snapshot_xmax(txid_current_snapshot()), pg_current_wal_insert_lsn() - '0/0'"
        )
        return time.perf_counter(), load_client.cpu_seconds([self._bystander.pid]), commits, float(log)

    def clocks(self) -> dict[int, float]:
        clocks: dict[int, float] = {}
        for pid in load_client.process_tree(self._postmaster):
            with suppress(OSError):  # it has just ended
                clocks[pid] = load_client.cpu_seconds([pid])
        return clocks

    def _row(self, statement: str) -> Any:
        return self._connection.execute(statement.encode()).fetchone()


def first_text_ms(servers: Sequence[Server]) -> list[float]:
    """The median time to first text of each server. They take turns, so that the machine's load affects all alike."""
    rounds = [[harness.drive("a daemon", SHORT, server).first_text_ms for server in servers] for _ in range(5)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def runs_per_second(servers: Sequence[Server], callers: int, load: Load = SHORT, seconds: float = SECONDS) -> float:
    """The throughput with `callers` callers on each server. Every reply is checked."""
    seeds, started = itertools.count(), time.perf_counter()

    async def call(server: Server) -> None:
        with closing(await Connection.open(server.port)) as connection:
            while time.perf_counter() - started < seconds:
                seed = next(seeds)
                (await load_client.chat(connection, load, load.prompt(seed))).check(load, seed)

    async def call_all() -> None:
        async with asyncio.timeout(load.timeout):
            await asyncio.gather(asyncio.sleep(seconds), *(call(server) for server in servers for _ in range(callers)))

    asyncio.run(call_all())
    return next(seeds) / (time.perf_counter() - started)


async def token_delays_ms(owner: Server, other: Server, seed: int) -> list[float]:
    """How much later each token reaches a reader on the other replica than one on the run's own."""

    async def arrivals(server: Server, run_id: str) -> list[float]:
        reply, times = Reply(), list[float]()
        with closing(await Connection.open(server.port)) as connection:
            connection.send(f"/api/v1/runs/{run_id}/events")
            async for data in connection.events():
                if (event := json.loads(data))["type"] == "text_delta":
                    reply.add_text(event["text"])
                    times.append(time.perf_counter())
                reply.finished = event["type"] == "run_completed"
        reply.check(PACED, seed)
        return times

    with closing(await Connection.open(owner.port)) as connection:
        run = await connection.fetch("/api/v1/agents/bench/invoke", {"input": PACED.prompt(seed), "wait": False})
    near, far = await asyncio.gather(arrivals(owner, run["run_id"]), arrivals(other, run["run_id"]))
    return [(there - here) * 1000 for here, there in zip(near, far, strict=True)]


async def all_token_delays_ms(owner: Server, other: Server) -> list[float]:
    runs = await asyncio.gather(*(token_delays_ms(owner, other, seed) for seed in range(PACED_RUNS)))
    return [delay for delays in runs for delay in delays]


@contextmanager
def daemons(agentpool: str, upstream: Server, urls: Sequence[str]) -> Generator[list[Server]]:
    with ExitStack() as stack:
        command = [agentpool, "serve", str(harness.HERE / "bench.yml"), "--protocol", "openai", "--protocol", "rest"]
        env = {"BENCH_UPSTREAM": f"http://127.0.0.1:{upstream.port}/v1"}

        def start(url: str) -> Server:
            return stack.enter_context(harness.serving([*command, "--db", url], env))

        with ThreadPoolExecutor() as threads:
            servers = list(threads.map(start, urls))
        runs_per_second(servers, 4, seconds=2)  # to warm up
        yield servers


def busy_seconds() -> float:
    """For how long the cores that this process may use have been busy with any program, as their mean."""
    times = psutil.cpu_times(percpu=True)
    cores = [times[core] for core in os.sched_getaffinity(0)]
    return statistics.mean(core.user + core.nice + core.system + core.irq + core.softirq for core in cores)


def report_speed(sqlite: Server, first: Server, second: Server) -> None:
    on_sqlite, on_postgres = first_text_ms([sqlite, first])
    delays = statistics.quantiles(asyncio.run(all_token_delays_ms(first, second)), n=100)
    rates = [runs_per_second(servers, MANY_CALLERS) for servers in ([sqlite], [first], [first, second])]
    harness.print_table(
        ("Figure", "Measured", "Target"),
        ("First text on SQLite, median", f"{on_sqlite:.1f} ms", ""),
        ("Added on PostgreSQL", f"{on_postgres - on_sqlite:.1f} ms", "100 ms"),
        ("A token's delay to another replica, median", f"{delays[49]:.0f} ms", ""),
        ("The same, p95", f"{delays[94]:.0f} ms", "100 ms"),
        ("Runs a second on SQLite", f"{rates[0]:.0f}", ""),
        ("Runs a second, one replica", f"{rates[1]:.0f}", ""),
        ("Runs a second, two replicas", f"{rates[2]:.0f}", ""),
    )


def report_cost(gauges: Gauges, replica: Server, idle: Cost) -> None:
    def per_run(callers: int) -> list[float]:
        rate, cost = gauges.measure_cost(replica, callers)
        net = (max(busy - resting, 0) / rate for busy, resting in zip(cost, idle, strict=True))
        return [*net, gauges.locked_ms(replica, callers)]

    _, streaming = gauges.measure_cost(replica, MANY_CALLERS, PACED)
    commits, log, database, bystander, locked = zip(per_run(1), per_run(MANY_CALLERS), strict=True)

    def cost_row(name: str, costs: Sequence[float]) -> tuple[str, ...]:
        return name, *(f"{cost:.2f}" for cost in costs)

    def saturation_row(name: str, costs_ms: Sequence[float]) -> tuple[str, ...]:
        return name, *(f"{1000 / cost:.0f}" if cost else "-" for cost in costs_ms)

    def fleet_row(name: str, of_one: float) -> tuple[str, ...]:
        return name, f"{of_one:.1f}", f"{of_one * FLEET:.0f}"

    harness.print_table(
        ("For each run", "1 caller", f"{MANY_CALLERS} callers"),
        cost_row("Transactions", commits),
        cost_row("Write-ahead log, KiB", log),
        cost_row("The lock for notifications is held, ms", locked),
        cost_row("PostgreSQL's CPU, ms", database),
        cost_row("CPU of each other replica, ms", bystander),
    )
    harness.print_table(
        ("The pool's runs a second that fill", "1 caller", f"{MANY_CALLERS} callers"),
        saturation_row("The lock for notifications", locked),
        saturation_row("One core of PostgreSQL", database),
        saturation_row("Every replica's core with notifications", bystander),
    )
    harness.print_table(
        ("All the time", "1 replica", f"{FLEET} replicas"),
        fleet_row("Connections", gauges.connections() / 2),
        fleet_row("At rest: PostgreSQL's CPU, % of a core", idle.database_ms / 2 / 10),
        fleet_row("Streaming: transactions a second", streaming.commits - idle.commits),
        fleet_row("Streaming: PostgreSQL's CPU, % of a core", (streaming.database_ms - idle.database_ms) / 10),
        fleet_row("Streaming: each other replica's CPU, %", max(streaming.bystander_ms - idle.bystander_ms, 0) / 10),
    )


def report_scaling(
    gauges: Gauges, relay: Server, upstream: Server, replicas: Sequence[Server], callers: int, seconds: float
) -> float:
    """Load one replica and then all, each with the same number of callers. Returns the ratio of their runs."""
    waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'"

    def counters() -> dict[str, float]:
        return asyncio.run(fetch(relay.port, "/stats")) | {
            "replicas_ms": load_client.cpu_seconds([replica.pid for replica in replicas]) * 1000,
            "benchmark_ms": load_client.cpu_seconds([relay.pid, upstream.pid, os.getpid(), gauges.pid]) * 1000,
            "busy": busy_seconds(),
        }

    def totals(loaded: Sequence[Server], callers: int, seconds: float) -> dict[str, float]:
        """What the whole pool does in a second."""
        clocks, before, began = gauges.clocks(), counters(), time.perf_counter()
        rate, waiters = gauges.sample(waiting, 0.1, lambda: runs_per_second(loaded, callers, seconds=seconds))
        spent = {name: count - before[name] for name, count in counters().items()}
        spent["database_ms"] = gauges.database_seconds(clocks) * 1000
        elapsed = time.perf_counter() - began
        return {"runs": rate, "waiting_ms": waiters * 1000} | {name: total / elapsed for name, total in spent.items()}

    idle = totals(replicas, 0, SECONDS)

    def measure(loaded: Sequence[Server]) -> dict[str, float]:
        busy = totals(loaded, callers, seconds)
        each = {name: max(busy[name] - idle[name], 0) / busy["runs"] for name in busy}
        own_ms = busy["database_ms"] + busy["replicas_ms"] + busy["benchmark_ms"]
        return {
            "Runs a second": busy["runs"],
            "For each run: round trips": each["round_trips"],
            "For each run: waiting for locks, ms": each["waiting_ms"],
            "For each run: writes put off by a lock": each["lock_timeouts"],
            "For each run: PostgreSQL's CPU, ms": each["database_ms"],
            "For each run: the replicas' CPU, ms": each["replicas_ms"],
            "For each run: the benchmark's own CPU, ms": each["benchmark_ms"],
            "Runs a second that fill a core of PostgreSQL": 1000 / each["database_ms"],
            "The cores are busy with all of this, %": own_ms / len(os.sched_getaffinity(0)) / 10,
            "The same, with other programs too, %": busy["busy"] * 100,
        }

    one, every = measure(replicas[:1]), measure(replicas)
    speedup = every["Runs a second"] / one["Runs a second"]
    harness.print_table(
        (f"With {LATENCY_MS} ms to the database", "1 replica", f"{len(replicas)} replicas"),
        *((name, f"{one[name]:.2f}", f"{every[name]:.2f}") for name in one),
        ("Against one replica", "1.00", f"{speedup:.2f}"),
    )
    return speedup


def report_freezes(gauges: Gauges, frozen: Server, other: Server) -> None:
    """Stop a streaming replica inside a write, and time a whole run on the other."""
    times: list[float] = []
    with ThreadPoolExecutor() as threads:
        streaming = threads.submit(runs_per_second, [frozen], 10, PACED, 3 * SECONDS)
        while len(times) < FREEZES and not wait([streaming], timeout=0.03).done:
            os.kill(frozen.pid, signal.SIGSTOP)
            try:
                time.sleep(0.02)  # a commit that was under way ends
                if gauges.has_open_write():
                    began = time.perf_counter()
                    harness.drive("the other replica", replace(SHORT, requests=1), other)
                    times.append((time.perf_counter() - began) * 1000)
            finally:
                os.kill(frozen.pid, signal.SIGCONT)
        streaming.result()
    harness.print_table(
        ("While a replica is frozen inside a write", "Measured", "Target"),
        (f"A whole run on another replica, slowest of {len(times)}", f"{max(times):.0f} ms", "1000 ms"),
    )


def measure_costs(agentpool: str, postgres: Postgres) -> None:
    url = postgres.new_database()
    with (
        tempfile.TemporaryDirectory() as folder,
        harness.mock("upstream") as upstream,
        daemons(agentpool, upstream, [f"sqlite:///{Path(folder, 'single.db')}", url, url]) as (sqlite, first, second),
        psycopg.connect(url, autocommit=True) as connection,
    ):
        gauges = Gauges(connection, second)
        _, idle = gauges.measure_cost(first, callers=0)  # now, before the loads leave work for autovacuum
        report_speed(sqlite, first, second)
        report_cost(gauges, first, idle)
        report_freezes(gauges, first, second)


def measure_scaling(agentpool: str, postgres: Postgres, callers: int, seconds: float) -> float:
    url = postgres.new_database()
    with (
        harness.mock("latency", "--target", str(postgres.port), "--delay-ms", str(LATENCY_MS)) as relay,
        harness.mock("upstream") as upstream,
        daemons(agentpool, upstream, [url.replace(f":{postgres.port}/", f":{relay.port}/")] * 4) as replicas,
        psycopg.connect(url, autocommit=True) as connection,
    ):
        return report_scaling(Gauges(connection, replicas[-1]), relay, upstream, replicas, callers, seconds)


def main() -> None:
    parser = harness.parser_for(__doc__)
    parser.add_argument("--only", choices=("costs", "scaling"))
    parser.add_argument("--callers", type=int, default=4, help="on each replica, for scaling")
    parser.add_argument("--seconds", type=float, default=15, help="of each load, for scaling")
    args = parser.parse_args()
    with Postgres(fsync="on", shared_buffers="128MB") as postgres:
        if args.only != "scaling":
            measure_costs(args.agentpool, postgres)
        if args.only != "costs" and measure_scaling(args.agentpool, postgres, args.callers, args.seconds) < MIN_SPEEDUP:
            raise SystemExit(f"Four replicas completed fewer than {MIN_SPEEDUP} times the runs of one.")


if __name__ == "__main__":
    main()
