"""Feedback as the cases of a dataset."""

from __future__ import annotations

import json
from typing import Any

from agentpool.requests import Caller
from agentpool.store import Database, feedback
from agentpool.store.feedback import Feedback, FeedbackQuery

GOOD = 4
"""From this rating on, an answer that no one corrected counts as the right one."""


async def export(database: Database, caller: Caller, only: FeedbackQuery) -> str:
    """JSONL with a case for each run whose right answer is known, the oldest first. The latest correction wins."""
    chosen: dict[str, Feedback] = {}
    after = None
    while True:
        page = await database.read(feedback.recent, caller, only, after=after, limit=500)
        for item in filter(_knows_the_answer, page.items):
            if chosen.setdefault(item.run_id, item).correction is None and item.correction is not None:
                chosen[item.run_id] = item
        if (after := page.next) is None:
            return "".join(json.dumps(_case(item)) + "\n" for item in reversed(chosen.values()))


def _knows_the_answer(item: Feedback) -> bool:
    confirmed = item.output is not None and (item.rating or 0) >= GOOD
    return bool(item.input.strip()) and (item.correction is not None or confirmed)


def _case(item: Feedback) -> dict[str, Any]:
    about = {"agent": item.agent, "prompt_version": item.prompt_version, "rating": item.rating, "comment": item.comment}
    return {
        "name": item.run_id,
        "input": item.input,
        "expected_output": item.output if item.correction is None else item.correction,
        "metadata": {key: value for key, value in about.items() if value is not None},
    }
