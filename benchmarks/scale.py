"""Check that memory stays bounded and cost stays in proportion as things grow. Exits 1 if a limit is passed."""

from __future__ import annotations

import asyncio
import contextlib
import json
import sqlite3
import statistics
import tempfile
import uuid
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import httpx2
import load_client
import stores
from compare import WARM_UP
from connection import BadReply, Connection, fetch
from harness import HERE, Server, checked, drive, mock, parser_for, print_table, serve_command, serving
from load_client import Load, Reply, chat, cpu_seconds, rss_mib, stateless
from mock_upstream import reply_tokens

TIMEOUT = 300
TURN = Load(0, tokens=20, requests=30, concurrency=1, timeout=TIMEOUT)
TEAM_SIZES = (4, 40)
MEMORIES = {
    "window": {"type": "sliding_window", "max_messages": 40},
    "summary": {"type": "summary", "summarize_after": 40},
}


class Figure(NamedTuple):
    name: str
    value: float
    limit: float
    unit: str


@dataclass(frozen=True)
class Bench:
    agentpool: str
    folder: Path
    upstream: Server

    @contextlib.contextmanager
    def daemon(self, database: str, manifest: str = "scale.yml") -> Generator[Server]:
        """Start a daemon. Each memory figure needs a new one, which has no freed memory to reuse."""
        command = serve_command(self.agentpool, self.folder / manifest, self.folder / database, "openai", "rest")
        with serving(command, {"PYTHONPATH": str(HERE)}) as daemon:
            asyncio.run(fetch(daemon.port, "/readiness"))
            drive("warm-up", WARM_UP, daemon)
            yield daemon

    async def count(self, counter: str) -> int:
        return (await fetch(self.upstream.port, "/stats"))[counter]

    async def wait_for_count(self, counter: str, minimum: int) -> None:
        async with asyncio.timeout(TIMEOUT):
            while await self.count(counter) < minimum:  # noqa: ASYNC110, the counter is another process's
                await asyncio.sleep(0.1)


def manifest_for(upstream: Server) -> dict[str, Any]:
    model = {"identifier": "openai:gpt-4o-mini", "base_url": f"http://127.0.0.1:{upstream.port}/v1", "api_key": "no"}
    tools = ["find_order", "search_catalogue", "stock_level", "delivery_estimate", "open_ticket"]
    agent = {"model": model, "tools": [f"shop_tools.{tool}" for tool in tools]}
    members = [f"member{number}" for number in range(max(TEAM_SIZES))]
    return {
        "agents": {
            **dict.fromkeys(["bench", *members], agent),
            "gated": {**agent, "requires_tool_confirmation": "always"},
            **{name: {**agent, "memory": memory} for name, memory in MEMORIES.items()},
        },
        "teams": {
            f"{mode}{size}": {"mode": mode, "members": members[:size]}
            for mode in ("parallel", "sequential")
            for size in TEAM_SIZES
        },
    }


def streams(bench: Bench) -> Iterator[Figure]:
    load = Load(0, tokens=20, hold=True, requests=1000, concurrency=1000, timeout=TIMEOUT)

    async def all_at_once(daemon: Server) -> load_client.Result:
        running = asyncio.create_task(load_client.run(replace(load, port=daemon.port), daemon.pid))
        await bench.wait_for_count("held_streams", load.requests)
        await fetch(bench.upstream.port, "/release", {})
        return await running

    with bench.daemon("streams.db") as daemon:
        result = checked("1,000 streams", asyncio.run(all_at_once(daemon)))
    kib_each = (result.rss_mib_peak - result.rss_mib_before) * 1024 / load.requests
    yield Figure("Memory for each of 1,000 open streams", kib_each, 400, "KiB")


def crowd(bench: Bench) -> Iterator[Figure]:
    """A stream takes two files. Under a hard limit of 20,000, the daemon queues the last few hundred runs."""
    load = Load(0, tokens=20, hold=True, requests=10_000, concurrency=10_000, timeout=3 * TIMEOUT)
    limits = {"concurrent_runs": load.requests, "queued_runs": 400}
    (bench.folder / "crowd.yml").write_text(json.dumps(manifest_for(bench.upstream) | {"limits": limits}))

    def count_runs(status: str) -> int:
        with contextlib.closing(sqlite3.connect(bench.folder / "crowd.db")) as database:
            return database.execute("SELECT count(*) FROM runs WHERE status = ?", [status]).fetchone()[0]

    async def all_at_once(daemon: Server) -> tuple[load_client.Result, int]:
        running, queued = asyncio.create_task(load_client.run(replace(load, port=daemon.port), daemon.pid)), 0
        while not running.done() and await bench.count("held_streams") + queued < load.requests:
            await asyncio.sleep(1)
            queued = count_runs("queued")
        while not running.done():
            await fetch(bench.upstream.port, "/release", {})
            await asyncio.wait([running], timeout=1)
        return await running, queued

    with bench.daemon("crowd.db", "crowd.yml") as daemon:
        result, queued = asyncio.run(all_at_once(daemon))
        checked("10,000 streams", result)
    yield Figure(f"Memory with 10,000 open streams, {queued} of them queued", result.rss_mib_peak, 2048, "MiB")


def stalled(bench: Bench) -> Iterator[Figure]:
    async def read_late(connection: Connection, load: Load, prompt: str) -> Reply:
        finished = await bench.count("finished_streams")
        connection.pause()
        reading = asyncio.create_task(chat(connection, load, prompt))
        await bench.wait_for_count("finished_streams", finished + 1)
        await asyncio.sleep(1)
        connection.resume()
        return await reading

    with bench.daemon("stalled.db") as daemon:
        result = drive("stalled", replace(TURN, client=stateless(read_late), tokens=200_000, requests=1), daemon)
    yield Figure(
        "Memory for a stalled reader of 200,000 tokens", result.rss_mib_peak - result.rss_mib_before, 32, "MiB"
    )


def endurance(bench: Bench) -> Iterator[Figure]:
    runs = replace(TURN, tokens=5, concurrency=8)
    with bench.daemon("endurance.db") as daemon:
        early = drive("runs", replace(runs, requests=2000), daemon).rss_mib_peak
        late = drive("runs", replace(runs, requests=8000), daemon).rss_mib_peak
    yield Figure("Growth of memory from run 2,000 to run 10,000", late - early, 3, "MiB")


def waiting(bench: Bench) -> Iterator[Figure]:
    async def leave_waiting(daemon: Server, count: int) -> float:
        with contextlib.closing(await Connection.open(daemon.port)) as connection:
            for _ in range(count):
                run = await connection.fetch("/api/v1/agents/gated/invoke", {"input": "tool=1"})
                if run["status"] != "waiting":
                    raise BadReply(run)
        return rss_mib([daemon.pid])

    def cost(daemon: Server) -> float:
        return _cost(
            daemon, "/api/v1/agents/gated/invoke", {"input": "tool=1"}, lambda run: run["status"] == "waiting", 10
        )

    with bench.daemon("waiting.db") as daemon, bench.daemon("few-waiting.db") as few:
        early, late = asyncio.run(leave_waiting(daemon, 300)), asyncio.run(leave_waiting(daemon, 700))
        asyncio.run(leave_waiting(few, 100))
        stores.add_waiting_runs(bench.folder / "waiting.db", 20_000)
        stores.wait_until_indexed(bench.folder / "waiting.db")
        ratio = _ratio(partial(cost, few), partial(cost, daemon))
    # The limit is what SQLite's cache of 2 MiB can add as it fills.
    yield Figure("Memory for each run that waits for an approval", (late - early) * 1024 / 700, 3, "KiB")
    yield Figure("CPU for a run that waits beside 20,000 others, against 100", ratio, 1.25, "x")


def growth(bench: Bench) -> Iterator[Figure]:
    with bench.daemon("growth.db") as daemon:

        def turns(requests: int, **changes: Any) -> Callable[[], float]:
            return lambda: drive("turn", replace(TURN, requests=requests, **changes), daemon).cpu_ms_per_request

        def resent(count: int) -> Callable[[], float]:
            text = "".join(reply_tokens(20, 0))
            return turns(
                3, history=({"role": "user", "content": text}, {"role": "assistant", "content": text}) * (count // 2)
            )

        def stored(count: int) -> Callable[[], float]:
            session = {"x-session-id": f"history{count}"}
            turns(1, headers=session)()
            stores.lengthen_session(bench.folder / "growth.db", session["x-session-id"], count)
            turns(1, headers=session)()
            if asyncio.run(bench.count("last_message_count")) <= count:
                raise BadReply("The model was not shown the whole session.")
            return turns(2, headers=session)

        def team(mode: str, size: int) -> Callable[[], float]:
            def has_all_members(run: Any) -> bool:
                return run["status"] == "completed" and run["usage"]["requests"] == size

            return lambda: _cost(daemon, f"/api/v1/agents/{mode}{size}/invoke", {"input": "go"}, has_all_members, 1)

        pairs = {
            "output, from 2,000 tokens": (turns(2, tokens=2000), turns(2, tokens=20_000)),
            "resent history, from 200 messages": (resent(200), resent(2000)),
            "stored history, from 200 messages": (stored(200), stored(2000)),
            "parallel team, from 4": [team("parallel", size) for size in TEAM_SIZES],
            "sequential team, from 4": [team("sequential", size) for size in TEAM_SIZES],
        }
        for name, (small, large) in pairs.items():
            yield Figure(f"CPU for ten times the {name}", _ratio(small, large), 12, "x")


def history(bench: Bench) -> Iterator[Figure]:
    """Every turn is really run. Ten are measured at a time, since a summary is written once in ten turns."""
    with bench.daemon("history.db") as daemon:

        def turns(agent: str, session: str, count: int) -> float:
            body = {"input": TURN.prompt(0), "session_id": session}
            return _cost(
                daemon, f"/api/v1/agents/{agent}/invoke", body, lambda run: run["status"] == "completed", count
            )

        def near_turn_50(agent: str) -> float:
            turns(agent, session := uuid.uuid4().hex, 45)
            return turns(agent, session, 10)

        for agent in MEMORIES:
            turns(agent, agent, 2000)
            ratio = _ratio(partial(near_turn_50, agent), partial(turns, agent, agent, 10))
            yield Figure(f"CPU for turn 2,000 with a {agent} of 40, against turn 50", ratio, 1.5, "x")


def sessions(bench: Bench) -> Iterator[Figure]:
    with bench.daemon("few.db") as few, bench.daemon("many.db") as many:
        stores.add_sessions(bench.folder / "few.db", 100)
        stores.add_sessions(bench.folder / "many.db", 100_000)
        stores.wait_until_indexed(bench.folder / "many.db")

        def turn(daemon: Server) -> Callable[[], float]:
            return lambda: drive("turn", replace(TURN, requests=10), daemon).cpu_ms_per_request

        def page(daemon: Server) -> Callable[[], float]:
            return lambda: _cost(daemon, "/api/v1/sessions?limit=50", None, lambda page: len(page["items"]) == 50, 20)

        for name, work in {"a turn": turn, "a page of sessions": page}.items():
            yield Figure(f"CPU for {name} with 100,000 sessions, against 100", _ratio(work(few), work(many)), 1.25, "x")


def usage(bench: Bench) -> Iterator[Figure]:
    rows, month = 1_000_000, "since=2026-01-01&until=2026-02-01"
    manifest, database, key = bench.folder / "usage.yml", bench.folder / "usage.db", uuid.uuid4().hex
    auth = {"api_keys": [{"key": key, "user": "admin", "roles": ["admin"]}]}
    manifest.write_text(json.dumps({"agents": {"bench": {"model": "scripted"}}, "server": {"auth": auth}}))
    command = serve_command(bench.agentpool, manifest, database, "rest")
    with serving(command):  # creates the tables
        pass
    stores.add_ledger(database, rows, users=1000)
    with serving(command) as daemon:

        def report(group: str) -> float:
            url = f"http://127.0.0.1:{daemon.port}/api/v1/usage?group_by={group}&{month}"
            before = cpu_seconds([daemon.pid])
            page = httpx2.get(url, headers={"authorization": f"Bearer {key}"}, timeout=TIMEOUT).json()
            if sum(item["requests"] for item in page["items"]) != rows:
                raise BadReply(page)
            return cpu_seconds([daemon.pid]) - before

        groups = ("user", "key", "agent", "model", "day", "day,model")
        slowest = max(statistics.median(report(group) for _ in range(3)) for group in groups)
    yield Figure("CPU for a month's usage report over a million requests", slowest, 1, "s")


def _cost(daemon: Server, path: str, body: object, is_right: Callable[[Any], bool], times: int) -> float:
    before = cpu_seconds([daemon.pid])
    for _ in range(times):
        if not is_right(answer := asyncio.run(fetch(daemon.port, path, body))):
            raise BadReply(answer)
    return cpu_seconds([daemon.pid]) - before


def _ratio(small: Callable[[], float], large: Callable[[], float]) -> float:
    return statistics.median(large() / small() for _ in range(5))


CHECKS = {
    check.__name__: check for check in (streams, crowd, stalled, endurance, waiting, growth, history, sessions, usage)
}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    args = parser.parse_args()
    with mock("upstream") as upstream, tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "scale.yml").write_text(json.dumps(manifest_for(upstream)))
        bench = Bench(args.agentpool, Path(scratch), upstream)
        figures = [figure for name in args.only for figure in CHECKS[name](bench)]
    rows = ([f.name, f"{f.value:.2f} {f.unit}", f"{f.limit:g} {f.unit}"] for f in figures)
    print_table(["Scale", "Measured", "Limit"], *rows)
    if over := [figure.name for figure in figures if figure.value > figure.limit]:
        raise SystemExit(f"Over the limit: {'; '.join(over)}")


if __name__ == "__main__":
    main()
