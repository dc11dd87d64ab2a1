"""Tools for test manifests. A copy lies beside each manifest, and keeps its files in that folder.

A test counts effects with `ledger(daemon.folder)`, whose lines are `refund 7`, `started KEY` and `finished KEY`, and
lets `slow` or `slow_async` finish with `release(daemon.folder, KEY)`.
"""

import asyncio
import time
from pathlib import Path

_FOLDER = Path(__file__).parent
_PATIENCE = 60


def find_order(order_id: int) -> str:
    """Look up an order."""
    return f"order {order_id} has shipped"


def refund(order_id: int) -> str:
    """Refund an order."""
    _record(f"refund {order_id}")
    return f"refunded order {order_id}"


def slow(key: str = "slow") -> str:
    """Work, in a thread, until released."""
    for pause in _pauses(key):
        time.sleep(pause)
    return f"finished {key}"


async def slow_async(key: str = "slow") -> str:
    """Work until released."""
    for pause in _pauses(key):
        await asyncio.sleep(pause)
    return f"finished {key}"


def noisy() -> str:
    """Print to stdout."""
    print("noise from a tool", flush=True)
    return "made some noise"


def broken() -> str:
    """Raise an exception."""
    raise RuntimeError("the shelf fell over")


def garbled() -> str:
    """Give text that UTF-8 and some databases cannot hold."""
    return "a NUL \x00 and half a pair \ud83d between words"


def ledger(folder):
    path = folder / "ledger.txt"
    return path.read_text(encoding="utf-8").splitlines() if path.exists() else []


def release(folder, key="slow"):
    (folder / f"release-{key}").touch()


def _record(line):
    with (_FOLDER / "ledger.txt").open("a", encoding="utf-8") as file:
        file.write(line + "\n")


def _pauses(key):
    _record(f"started {key}")
    end = time.monotonic() + _PATIENCE
    while not (_FOLDER / f"release-{key}").exists():
        if time.monotonic() > end:
            raise TimeoutError(f"{key} was never released")
        yield 0.02
    _record(f"finished {key}")
