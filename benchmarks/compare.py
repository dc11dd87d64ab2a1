"""Measure agentpool and its baseline servers in one run: server CPU per request, with every reply checked.

The servers take turns within each round, and the figure is the median of the rounds, so compare only figures from
one run.
"""

from __future__ import annotations

import contextlib
import json
import statistics
import tempfile
import time
from pathlib import Path

from harness import HERE, Server, drive, mock, parser_for, print_table, serve_command, serving
from load_client import Load

WORKLOADS = {
    "short": Load(0, stream=False, tokens=20, requests=40),
    "tool": Load(0, tool=True, tokens=100, delay_ms=2, requests=12),
    "burst": Load(0, tokens=200, requests=16),
    "busy": Load(0, tokens=100, delay_ms=20, requests=100, concurrency=100),
    "quiet": Load(0, tokens=50, delay_ms=20, requests=5, concurrency=5),
}
FIRST_REPLY = Load(0, tokens=5, requests=1, concurrency=1)
WARM_UP = Load(0, tokens=20, requests=12)
Figures = dict[str, dict[str, float]]


def first_reply_after(name: str, command: list[str], env: dict[str, str]) -> float:
    started = time.perf_counter()
    with serving(command, env) as server:
        drive(name, FIRST_REPLY, server)
        return time.perf_counter() - started


def measure(commands: dict[str, list[str]], env: dict[str, str], workloads: list[str], rounds: int) -> Figures:
    figures: Figures = {}
    starts = [
        {name: first_reply_after(name, command, env) for name, command in commands.items()} for _ in range(rounds)
    ]
    with contextlib.ExitStack() as stack:
        servers: dict[str, Server] = {}
        for name, command in commands.items():
            servers[name] = stack.enter_context(serving(command, env))
            first = drive(name, FIRST_REPLY, servers[name])
            figures[name] = {"start_s": statistics.median(s[name] for s in starts), "idle_mib": first.rss_mib_peak}
            drive(name, WARM_UP, servers[name])
        for workload in workloads:
            # The floor relays and runs no tools.
            names = [name for name in servers if not (name == "floor" and WORKLOADS[workload].tool)]
            samples = [{name: drive(name, WORKLOADS[workload], servers[name]) for name in names} for _ in range(rounds)]
            for name in names:
                figures[name][workload] = statistics.median(s[name].cpu_ms_per_request for s in samples)
                figures[name][f"{workload}_first_text_ms"] = statistics.median(s[name].first_text_ms for s in samples)
    return figures


def report(figures: Figures, workloads: list[str]) -> None:
    columns = {workload: workload for workload in workloads}
    if "quiet" in workloads:
        columns["quiet_first_text_ms"] = "First text, ms"
    columns |= {"start_s": "First reply, s", "idle_mib": "Idle MiB"}
    rows = [[name, *(f"{row[c]:.1f}" if c in row else "-" for c in columns)] for name, row in figures.items()]
    for name in ("naive", "langgraph"):
        if name in figures:
            rows.append(
                [f"{name} / agentpool", *(f"{figures[name][c] / figures['agentpool'][c]:.2f}x" for c in columns)]
            )
    print_table(["CPU ms per request", *columns.values()], *rows)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--peers", required=True, help="the Python that has requirements.txt installed")
    parser.add_argument("--against", nargs="+", default=["naive", "langgraph", "floor"])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    with mock("upstream") as provider, tempfile.TemporaryDirectory() as scratch:
        upstream = f"http://127.0.0.1:{provider.port}/v1"
        commands = {n: [args.peers, str(HERE / f"server_{n}.py"), "--upstream", upstream] for n in args.against}
        commands["agentpool"] = serve_command(args.agentpool, HERE / "bench.yml", Path(scratch, "bench.db"), "openai")
        figures = measure(commands, {"BENCH_UPSTREAM": upstream}, args.workloads, args.rounds)
    if args.json:
        print(json.dumps(figures))
    else:
        report(figures, args.workloads)


if __name__ == "__main__":
    main()
