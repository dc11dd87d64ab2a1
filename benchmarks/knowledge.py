"""Measure the quality of knowledge search on a judged collection, and its speed. Exits 1 if a limit is passed.

The collection is a folder with `documents.jsonl`, of `{id, text}`, and `questions.jsonl`, of `{question, relevant}`.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import json
import math
import random
import statistics
import sys
import tempfile
import time
from collections.abc import AsyncGenerator, Iterable
from pathlib import Path
from typing import Any

from harness import print_table

from agentpool import AgentPool

MAX_P95 = 0.1
MAX_GROWTH = 1.5
"""The CPU for a chunk in the last tenth of a large base, against one in the first."""
STEPS = 10
CHUNKS_PER_FILE = 50


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def ndcg_at_10(ranked: Iterable[str], relevant: set[str]) -> float:
    gains = [1 / math.log2(rank + 2) for rank in range(10)]
    found = sum(gain for gain, name in zip(gains, dict.fromkeys(ranked), strict=False) if name in relevant)
    return found / sum(gains[: len(relevant)])


@contextlib.asynccontextmanager
async def indexed(folder: Path, db: str | None, embedder: str | None = None) -> AsyncGenerator[AgentPool]:
    """A pool whose base `docs` has caught up with the folder's files."""
    base = {"paths": ["docs"], "embedder": embedder, "scan_interval": "1h"}
    agent = {"model": "scripted", "tools": [{"type": "knowledge", "bases": ["docs"]}]}
    (folder / "agents.yml").write_text(json.dumps({"knowledge": {"docs": base}, "agents": {"desk": agent}}))
    async with AgentPool(folder / "agents.yml", db=db) as pool:
        while (state := await pool.service.knowledge.state(pool.service.local_caller, "docs")).status != "ready":
            if state.error:
                sys.exit(state.error)
            await asyncio.sleep(0.5)
        yield pool


async def search(pool: AgentPool, question: str, limit: int) -> list[str]:
    passages, _ = await pool.service.knowledge.search(pool.service.local_caller, "docs", question, limit)
    return [Path(passage.source).stem for passage in passages]


async def quality(args: argparse.Namespace, folder: Path) -> bool:
    """Each document is a file, and is ranked by its best passage."""
    for document in read_lines(args.collection / "documents.jsonl"):
        (folder / "docs" / f"{document['id']}.txt").write_text(document["text"], encoding="utf-8")
    async with indexed(folder, args.db, args.embedder) as pool:
        questions = read_lines(args.collection / "questions.jsonl")
        scores = [ndcg_at_10(await search(pool, q["question"], 30), set(q["relevant"])) for q in questions]
    print(f"nDCG@10 over {len(scores)} questions: {statistics.mean(scores):.3f}")
    return statistics.mean(scores) >= args.at_least


async def speed(args: argparse.Namespace, folder: Path) -> bool:
    """Each chunk is six of the collection's sentences, drawn at random, so its words are as frequent as there."""
    texts = (document["text"] for document in read_lines(args.collection / "documents.jsonl"))
    sentences = [sentence for text in texts for sentence in text.split(". ") if 20 < len(sentence) < 240]
    draw, costs = random.Random(0), list[float]()
    for step in range(STEPS):
        for file in range(args.chunks // STEPS // CHUNKS_PER_FILE):
            sections = (f"# {number}\n{'. '.join(draw.sample(sentences, 6))}" for number in range(CHUNKS_PER_FILE))
            (folder / "docs" / f"{step}-{file}.md").write_text("\n".join(sections), encoding="utf-8")
        started = time.process_time()
        async with indexed(folder, args.db):
            costs.append(time.process_time() - started)
    questions = [line["question"] for line in read_lines(args.collection / "questions.jsonl")]
    async with indexed(folder, args.db) as pool:
        chunks = (await pool.service.knowledge.state(pool.service.local_caller, "docs")).chunks
        alone = [await timed(pool["desk"].run("Hello")) for _ in range(100)]
        started = time.process_time()
        searches = [await timed(search(pool, question, 10)) for question in questions]
        search_cpu = (time.process_time() - started) / len(questions)
        beside = await runs_beside_searches(pool, questions)
    growth = costs[-1] / costs[0]
    print_table(
        (f"{chunks:,} chunks", "Measured", "Limit"),
        ("CPU for indexing", f"{sum(costs):.0f} s", ""),
        ("CPU for the last tenth, against the first", f"{growth:.2f} x", f"{MAX_GROWTH} x"),
        ("CPU for a search, mean", f"{1000 * search_cpu:.0f} ms", ""),
        ("A search, p95", f"{1000 * p95(searches):.0f} ms", f"{1000 * MAX_P95:.0f} ms"),
        ("A run by itself, p95", f"{1000 * p95(alone):.0f} ms", ""),
        ("A run beside constant searching, p95", f"{1000 * p95(beside):.0f} ms", ""),
    )
    return growth <= MAX_GROWTH and p95(searches) <= MAX_P95


async def runs_beside_searches(pool: AgentPool, questions: list[str]) -> list[float]:
    async def search_all() -> None:
        for question in questions:
            await search(pool, question, 10)

    searching, times = asyncio.create_task(search_all()), list[float]()
    while not searching.done():
        times.append(await timed(pool["desk"].run("Hello")))
    await searching
    return times


async def timed(work: Any) -> float:
    started = time.perf_counter()
    await work
    return time.perf_counter() - started


def p95(times: list[float]) -> float:
    return statistics.quantiles(times, n=20)[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["quality", "speed"])
    parser.add_argument("collection", type=Path, help="The collection's folder.")
    parser.add_argument("--db", help="The URL of an empty PostgreSQL database. Default: a new SQLite file.")
    parser.add_argument("--embedder", help="For quality: an embedder, such as local.")
    parser.add_argument("--at-least", type=float, default=0, help="For quality: the lowest nDCG@10 that passes.")
    parser.add_argument("--chunks", type=int, default=100_000, help="For speed: the size of the base.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "docs").mkdir()
        measure = quality if args.measure == "quality" else speed
        sys.exit(not asyncio.run(measure(args, Path(folder))))


if __name__ == "__main__":
    main()
