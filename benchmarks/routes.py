"""Measure `busy` through every protocol and to every kind of provider, on one daemon that serves all protocols."""

from __future__ import annotations

import asyncio
import contextlib
import statistics
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from compare import FIRST_REPLY, WORKLOADS
from connection import fetch
from harness import HERE, Server, drive, mock, parser_for, print_table, serve_command, serving
from load_client import Load, rss_mib
from protocol_clients import CLIENTS

BUSY = WORKLOADS["busy"]
BASELINE = "Chat Completions"
MAX_RATIO = 1.5
"""The most that another protocol may cost, as a multiple of the baseline."""
STRICTER_RATIOS = {"Anthropic Messages": 1.3, "Vercel AI SDK": 1.3}

PROTOCOLS = {name: replace(BUSY, client=client) for name, client in CLIENTS.items()}
UPSTREAMS = {
    "To Responses": replace(BUSY, model="responses"),
    "To Anthropic": replace(BUSY, model="anthropic"),
    "Through TLS": replace(BUSY, model="tls"),
    "Through TLS and a proxy": replace(BUSY, model="proxied"),
}


def create_certificate(folder: Path) -> tuple[str, str]:
    """Create a certificate for loopback, and return its path and its key's."""
    certificate, key = str(folder / "certificate.pem"), str(folder / "key.pem")
    names = ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1"]
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "1", *names]
    subprocess.run([*command, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    return certificate, key


def measure_start(agentpool: str, database: Path, upstream: Server, rounds: int) -> None:
    env = {"BENCH_UPSTREAM": f"http://127.0.0.1:{upstream.port}/v1"}

    def start(protocols: list[str]) -> list[float]:
        started = time.perf_counter()
        with serving(serve_command(agentpool, HERE / "bench.yml", database, *protocols), env) as daemon:
            moments = [time.perf_counter()]
            drive("agentpool", FIRST_REPLY, daemon)
            moments.append(time.perf_counter())
            asyncio.run(fetch(daemon.port, "/readiness"))
            moments.append(time.perf_counter())
            return [*(moment - started for moment in moments), rss_mib([daemon.pid])]

    samples = [{"One protocol": start(["openai"]), "All protocols": start([])} for _ in range(rounds)]
    rows = [["Start", "Port open, s", "First reply, s", "Ready, s", "Idle MiB"]]
    for name in samples[0]:
        columns = zip(*(sample[name] for sample in samples), strict=True)
        rows.append([name, *(f"{statistics.median(column):.1f}" for column in columns)])
    print_table(*rows)


def measure(loads: dict[str, Load], daemon: Server, rounds: int) -> dict[str, float]:
    for name, load in loads.items():
        drive(name, replace(load, tokens=20, requests=8, concurrency=8), daemon)
    drive(BASELINE, BUSY, daemon)  # otherwise the first route would pay for growing the heap
    samples = [{name: drive(name, load, daemon) for name, load in loads.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name].cpu_ms_per_request for sample in samples) for name in loads}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--only", nargs="+", choices=[*PROTOCOLS, *UPSTREAMS], default=[], metavar="ROUTE")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    loads = {name: load for name, load in (PROTOCOLS | UPSTREAMS).items() if name in (BASELINE, *(args.only or [name]))}
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        certificate, key = create_certificate(scratch)
        plain = stack.enter_context(mock("upstream"))
        secure = stack.enter_context(mock("upstream", "--tls", certificate, key))
        proxy = stack.enter_context(mock("proxy", "--target", str(secure.port)))
        if not args.only:
            measure_start(args.agentpool, scratch / "start.db", plain, args.rounds)
        env = {
            "BENCH_UPSTREAM": f"http://127.0.0.1:{plain.port}",
            "BENCH_TLS_PORT": str(secure.port),
            "SSL_CERT_FILE": certificate,
            "HTTPS_PROXY": f"http://127.0.0.1:{proxy.port}",
            "NO_PROXY": "localhost",
        }
        command = serve_command(args.agentpool, HERE / "routes.yml", scratch / "routes.db")
        daemon = stack.enter_context(serving(command, env))
        asyncio.run(fetch(daemon.port, "/readiness"))
        costs = measure(loads, daemon, args.rounds)
        if "Through TLS and a proxy" in loads and not asyncio.run(fetch(proxy.port, "/stats"))["tunnels"]:
            raise SystemExit("The proxy was not used.")
    rows = ([name, f"{cost:.1f}", f"{cost / costs[BASELINE]:.2f}x"] for name, cost in costs.items())
    print_table(["Route", "CPU ms per request", "Against the first"], *rows)
    limits = dict.fromkeys(PROTOCOLS, MAX_RATIO) | STRICTER_RATIOS
    if over := [
        f"{name} is over {most}x." for name, most in limits.items() if costs.get(name, 0) > most * costs[BASELINE]
    ]:
        raise SystemExit(" ".join(over))


if __name__ == "__main__":
    main()
