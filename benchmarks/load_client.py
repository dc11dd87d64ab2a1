"""A bounded load that checks every reply.

The server under test must pass the prompt on to `mock_upstream.py`. Each request has its own seed; a reply counts
only if its text is exactly the one for that seed and it ends as its protocol requires.
"""

from __future__ import annotations

import asyncio
import json
import re
import statistics
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from connection import BadReply, Connection
from mock_upstream import reply_tokens


@dataclass
class Reply:
    """What has arrived of one reply."""

    parts: list[str] = field(default_factory=list[str])
    first_text_at: float = 0.0
    finished: bool = False

    def add_text(self, text: str | None) -> None:
        if text:
            self.first_text_at = self.first_text_at or time.perf_counter()
            self.parts.append(text)

    def check(self, load: Load, seed: int) -> None:
        if (text := "".join(self.parts)) != "".join(reply_tokens(load.tokens, seed)):
            raise BadReply(f"wrong text for seed {seed}: {text[:80]!r} ({len(text)} characters)")
        if not self.finished:
            raise BadReply("no end of reply")


Ask = Callable[[Connection, "Load", str], Awaitable[Reply]]
Client = Callable[[int], AbstractAsyncContextManager[Ask]]
"""Takes a port, and opens whatever the requests of one load share."""


async def chat(connection: Connection, load: Load, prompt: str) -> Reply:
    options = {"stream_options": {"include_usage": True}} if load.stream else {}
    messages = [*load.history, {"role": "user", "content": prompt}]
    body = {"model": load.model, "messages": messages, "stream": load.stream, **options}
    connection.send("/v1/chat/completions", body, load.headers)
    reply = Reply()
    completion_tokens: int = -1

    def add_event(data: bytes) -> None:
        nonlocal completion_tokens
        event = json.loads(data)
        if event.get("error"):
            raise BadReply(f"error event: {data[:200]!r}")
        for choice in event["choices"]:
            message: dict[str, Any] = choice.get("delta") or choice.get("message") or {}
            reply.add_text(message.get("content"))
            reply.finished |= choice.get("finish_reason") == "stop"
        if event.get("usage"):
            completion_tokens = event["usage"]["completion_tokens"]

    if load.stream:
        done = False
        async for data in connection.events():
            if data == b"[DONE]":
                done = True
            else:
                add_event(data)
        reply.finished &= done
    else:
        add_event(await connection.whole())
    if completion_tokens != load.tokens:
        raise BadReply(f"wrong usage: {completion_tokens}")
    return reply


def stateless(ask: Ask) -> Client:
    """The client of a protocol whose requests share nothing."""
    return lambda port: nullcontext(ask)


@dataclass(frozen=True)
class Load:
    port: int
    client: Client = field(default=stateless(chat))
    model: str = "bench"
    stream: bool = True
    tokens: int = 200
    delay_ms: int = 0
    tool: bool = False
    hold: bool = False
    history: tuple[dict[str, str], ...] = ()
    headers: Mapping[str, str] | None = None
    requests: int = 50
    concurrency: int = 4
    timeout: float = 60.0

    def prompt(self, seed: int) -> str:
        return f"tokens={self.tokens} delay_ms={self.delay_ms} seed={seed} tool={self.tool:d}" + " hold=1" * self.hold


@dataclass(frozen=True)
class Result:
    failed: int
    first_error: str | None
    first_text_ms: float
    cpu_ms_per_request: float
    rss_mib_before: float
    rss_mib_peak: float


def process_tree(pid: int) -> list[int]:
    parents: dict[int, int] = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            parents[int(stat.parent.name)] = int(stat.read_text().rpartition(")")[2].split()[1])
        except OSError:
            continue  # it exited meanwhile
    tree = [pid]
    for member in tree:
        tree.extend(child for child, parent in parents.items() if parent == member)
    return tree


def cpu_seconds(pids: list[int]) -> float:
    """User + system CPU time of all threads, from each process's CPU clock (clock_getcpuclockid)."""
    return sum(time.clock_gettime((~pid << 3) | 2) for pid in pids)


def rss_mib(pids: list[int]) -> float:
    texts = (Path(f"/proc/{pid}/status").read_text() for pid in pids)
    return sum(int(found[1]) for text in texts if (found := re.search(r"VmRSS:\s+(\d+)", text))) / 1024


async def run(load: Load, pid: int) -> Result:
    """Send `load.requests` requests over `load.concurrency` keep-alive connections, and watch a process tree."""
    seeds = iter(range(load.requests))
    errors: list[str] = []
    first_text_ms: list[float] = []
    pids = process_tree(pid)
    rss = [rss_mib(pids)]

    async def worker(ask: Ask) -> None:
        connection: Connection | None = None
        for seed in seeds:
            try:
                connection = connection or await Connection.open(load.port)
                started = time.perf_counter()
                reply = await ask(connection, load, load.prompt(seed))
                reply.check(load, seed)
                first_text_ms.append((reply.first_text_at - started) * 1000)
            except (BadReply, OSError, EOFError, ValueError, KeyError) as error:
                errors.append(repr(error))
                if connection:
                    connection.close()
                connection = None
        if connection:
            connection.close()

    async with load.client(load.port) as ask:
        cpu, wall = cpu_seconds(pids), time.perf_counter()
        pending = {asyncio.create_task(worker(ask)) for _ in range(load.concurrency)}
        all_done = asyncio.create_task(asyncio.wait(pending))
        while not all_done.done() and time.perf_counter() - wall < load.timeout:
            await asyncio.wait([all_done], timeout=0.1)
            rss.append(rss_mib(pids))
        cpu = cpu_seconds(pids) - cpu
        errors += ["timed out" for task in pending if task.cancel()]
    return Result(
        failed=load.requests - len(first_text_ms),
        first_error=next(iter(errors), None),
        first_text_ms=statistics.median(first_text_ms or [0]),
        cpu_ms_per_request=cpu / load.requests * 1000,
        rss_mib_before=rss[0],
        rss_mib_peak=max(rss),
    )
