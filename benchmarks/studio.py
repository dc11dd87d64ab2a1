"""Time how long each page of Studio takes to open in Chromium, on a large database.

Exits 1 if a page passes the limit. A time is the median of several loads of the whole document, from the navigation
until the page shows its data and nothing is still loading. It needs `chromium` and the tools of `scripts/test`.
"""

from __future__ import annotations

import asyncio
import json
import shutil
import sqlite3
import statistics
import sys
import tempfile
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import queries
import stores
from harness import Server, parser_for, print_table, serve_command, serving
from load_client import cpu_seconds
from playwright.sync_api import CDPSession, Page, sync_playwright

LIMIT_MS = 1000
USERS = 1000
DOCUMENTS = 200
OFFLINE = "--disable-gpu --no-first-run --disable-background-networking --disable-component-update --disable-sync"
SHOWN = """selector => document.querySelector(selector) && !document.querySelector("main .loading")
    && ![...document.querySelectorAll("td")].some(cell => cell.textContent === "…") && performance.now()"""


class View(NamedTuple):
    name: str
    path: str
    selector: str = "tbody tr"
    """What is there once the page has its data."""


class Timing(NamedTuple):
    """In milliseconds. On a busy machine, only the CPU times mean much."""

    waited: float
    daemon_cpu: float
    browser_cpu: float


RUN, SESSION = f"run_{2:032x}", f"ses_{2:032x}"
VIEWS = [
    View("Agents", "/agents"),
    View("An agent with half of the runs", "/agents/busy", ".facts"),
    View("Its prompts", "/agents/busy/prompts", ".card"),
    View("Chat", f"/chat/{SESSION}", ".said"),
    View("Inbox", "/inbox", "h1"),
    View("Runs", "/runs"),
    View("Runs that failed", "/runs?status=failed"),
    View("A run", f"/runs/{RUN}", ".facts"),
    View("Its debugger", f"/runs/{RUN}/debug", "h1"),
    View("New agent", "/new", "h1"),
    View("Usage by model", "/usage", ".chart"),
    View("Usage by user", "/usage?by=user", ".chart"),
    View("Usage by key", "/usage?by=key", ".chart"),
    View("Keys", "/keys"),
    View("Users", "/users"),
    View("A user", "/users/user7", ".facts"),
    View("Audit log", "/audit"),
    View("Audit log of an actor with no entries", "/audit?actor=nobody", ".empty"),
    View("Knowledge", "/knowledge"),
    View("A knowledge base, with a search", "/knowledge/handbook?q=teapot", "article"),
    View("Your data", "/account", ".empty"),
]


def fill(path: Path, total: int) -> None:
    queries.fill(path, total)
    asyncio.run(queries.upgrade(f"sqlite:///{path}"))
    add_history(path, total)


def add_history(path: Path, total: int) -> None:
    """Replace the ledger with one of many users over the last 31 days, and give each row an audit entry."""
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript("DELETE FROM ledger; DELETE FROM daily_usage")
    stores.add_ledger(path, total, USERS, (datetime.now(UTC) - timedelta(days=30)).date())
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(
            'INSERT INTO audit (at, workspace, actor, action, target, "user", details) '
            "SELECT at, workspace, \"user\", 'approval.approved', run_id, \"user\", '{}' FROM ledger"
        )


def write_manifest(folder: Path) -> Path:
    (folder / "handbook").mkdir()
    for number in range(DOCUMENTS):
        (folder / "handbook" / f"{number}.md").write_text(f"You may return teapot {number}.")
    manifest = queries.manifest()
    manifest["server"]["auth"]["stored_keys"] = True
    manifest["knowledge"] = {"handbook": {"paths": ["handbook/"]}}
    manifest["agents"]["idle"]["tools"] = [{"type": "knowledge", "bases": ["handbook"]}]
    (config := folder / "studio.yml").write_text(json.dumps(manifest))
    return config


def time_view(page: Page, daemon: Server, browser: CDPSession, view: View, repeats: int) -> Timing:
    def cpu_ms() -> tuple[float, float]:
        processes = browser.send("SystemInfo.getProcessInfo")["processInfo"]
        return cpu_seconds([daemon.pid]) * 1000, sum(process["cpuTime"] for process in processes) * 1000

    waits, before = list[float](), cpu_ms()
    page.evaluate("hash => history.replaceState(null, '', hash)", f"#{view.path}")
    for _ in range(repeats):
        page.reload(wait_until="commit")
        waits.append(page.wait_for_function(SHOWN, arg=view.selector, polling=20).json_value())
        if problems := page.locator(".problem").all_inner_texts():
            raise SystemExit(f"{view.name} shows an error: {problems[0]}")
    timing = Timing(statistics.median(waits), *((b - a) / repeats for a, b in zip(before, cpu_ms(), strict=True)))
    print(f"{view.name}: {timing}", file=sys.stderr)
    return timing


def time_views(daemon: Server, views: list[View], repeats: int) -> dict[str, Timing]:
    url, key = f"http://127.0.0.1:{daemon.port}", queries.KEYS["admin"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE.split())
        page = browser.new_page(reduced_motion="reduce")
        for number in range(100):
            new_key = {"user": f"user{number}", "budget": "5/day"}
            page.request.post(f"{url}/api/v1/keys", data=new_key, headers={"x-api-key": key}, fail_on_status_code=True)
        page.goto(f"{url}/studio/")
        page.get_by_label("API key or token").fill(key)
        page.keyboard.press("Enter")
        page.get_by_role("heading", name="Agents").wait_for()
        session = browser.new_browser_cdp_session()
        return {view.name: time_view(page, daemon, session, view, repeats) for view in views}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--runs", type=int, default=200_000, help="how many runs the database holds; 20,000 or more")
    parser.add_argument("--keep", type=Path, help="a file for the database, which is filled only if it is missing")
    parser.add_argument("--only", default="", help="time only the pages with this in their name")
    parser.add_argument("--repeats", type=int, default=5, help="how often each page is loaded")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        database = args.keep or Path(scratch, "large.db")
        if not database.exists():
            fill(database, args.runs)
        with serving(
            serve_command(args.agentpool, write_manifest(Path(scratch)), database.absolute(), "studio")
        ) as daemon:
            times = time_views(daemon, [view for view in VIEWS if args.only in view.name], args.repeats)
    rows = ((name, *(f"{figure:.0f}" for figure in timing)) for name, timing in times.items())
    print_table((f"With {args.runs:,} runs", "ms", "The daemon's CPU, ms", "The browser's CPU, ms"), *rows)
    if over := [name for name, timing in times.items() if timing.waited > LIMIT_MS]:
        raise SystemExit(f"Over the limit: {'; '.join(over)}")


if __name__ == "__main__":
    main()
