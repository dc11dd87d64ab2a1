"""The tools and the sign-in of the soak's manifest. A copy lies beside it, and records effects in that folder."""

import time
import uuid
from pathlib import Path

from agentpool import Caller

EFFECTS = "effects.txt"
APPROVER = "ops"


def pay(order: str) -> str:
    """Pay an order."""
    receipt = f"receipt-{uuid.uuid4().hex[:8]}"
    time.sleep(0.1)  # so that faults land before the effect, and after it
    with Path(__file__).with_name(EFFECTS).open("a", encoding="utf-8") as file:
        file.write(f"{order} {receipt} {time.monotonic()}\n")
    time.sleep(0.1)
    return receipt


def who(credential, request):
    return Caller(credential, roles=("admin", "finance") if credential == APPROVER else ()) if credential else None
