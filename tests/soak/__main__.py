"""Kill and freeze real daemons under load, and check that no run is lost or stuck, no effect doubled, and no failure
shown as success."""

import argparse
import sys
import tempfile
import threading
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path

from tests.soak.checks import Evidence, figures, violations
from tests.soak.pool import DAEMONS, FAULTS, SoakPool
from tests.support.daemon import FORKS
from tests.support.postgres import Postgres

PROGRESS_INTERVAL = 20
PRELOADED = ("agentpool.runs.dbos_dispatcher", "agentpool.runs.dbos_queue")
"""Imported once by the fork server, and not after each kill."""


def soak(folder, faults, seed, databases, pools_each):
    """Inflict at least `faults` faults on daemons with a run under way. Returns each pool's `Evidence`."""
    with ExitStack() as stack:
        servers = [stack.enter_context(Postgres(max_connections=400)) if d == "postgres" else None for d in databases]
        pools = [
            stack.enter_context(SoakPool(folder / f"{database}-{n}", f"{seed} {database} {n}", server))
            for database, server in zip(databases, servers, strict=True)
            for n in range(pools_each)
        ]
        threads = stack.enter_context(ThreadPoolExecutor(len(pools) * DAEMONS))
        stopped, started = threading.Event(), time.monotonic()

        def counted():
            return sum(pool.figures[fault] for pool in pools for fault in FAULTS)

        def is_over():
            return stopped.is_set() or counted() >= faults

        def gather(pool):
            pool.settle()
            return Evidence(pool)

        loops = {threads.submit(pool.inflict, n, is_over): pool for pool in pools for n in range(DAEMONS)}
        try:
            while not wait(loops, PROGRESS_INTERVAL, FIRST_EXCEPTION).done:
                print(f"{counted()} faults after {time.monotonic() - started:.0f} s", flush=True)
        except KeyboardInterrupt:
            print("Stopping early, to check what has run.", flush=True)
        stopped.set()
        for loop, pool in loops.items():
            if error := loop.exception():
                pool.errors.append(f"the faults stopped: {error!r}")
        return list(threads.map(gather, pools))


def report(evidence):
    """Print the figures of each database and all violations, and return the number of those."""
    columns = {}
    for each in evidence:
        counts = each.pool.figures + figures(each)
        columns[each.pool.kind] = counts + columns.get(each.pool.kind, counts - counts)
    print(f"{'':44}", *(f"{kind:>9}" for kind in columns))
    for name in [*FAULTS, *sorted({name for counts in columns.values() for name in counts} - FAULTS.keys())]:
        print(f"{name:44}", *(f"{counts[name]:9}" for counts in columns.values()))
    found = [f"{each.pool.folder.name}: {line}" for each in evidence for line in violations(each)]
    print(*found, f"{len(found)} violations", sep="\n")
    return len(found)


def main():
    parser = argparse.ArgumentParser("scripts/soak", description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, help="how many must hit a daemon with a run under way")
    parser.add_argument("--seed", type=int, default=1, help="decides the jobs, the faults and the delay before each")
    parser.add_argument("--database", choices=["sqlite", "postgres", "both"], default="both")
    parser.add_argument("--pools", type=int, default=2, help=f"pools of {DAEMONS} daemons on each kind of database")
    parser.add_argument(
        "--folder", type=Path, help="a new folder for the logs; by default a temporary one, which is kept"
    )
    options = parser.parse_args()
    databases = ["sqlite", "postgres"] if options.database == "both" else [options.database]
    FORKS.preload(*PRELOADED)
    folder = (options.folder or Path(tempfile.mkdtemp(prefix="agentpool-soak-"))).absolute()
    print(f"Seed {options.seed}. The logs are in {folder}", flush=True)
    sys.exit(1 if report(soak(folder, options.faults, options.seed, databases, options.pools)) else 0)


if __name__ == "__main__":
    main()
