"""What people thought of runs, and its export as a dataset."""

from __future__ import annotations

import json
from typing import Any

from agentpool.records import Page
from agentpool.requests import Caller
from agentpool.store import feedback
from agentpool.store.database import Database
from agentpool.store.feedback import Feedback, FeedbackQuery, FeedbackTotals

GOOD = 4
"""From this rating on, an answer that no one corrected counts as the right one."""


class FeedbackService:
    """An admin sees the feedback of the workspace, and anyone else their own."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def give(self, caller: Caller, run_id: str, fields: dict[str, Any]) -> tuple[Feedback, bool]:
        """Store or change the caller's feedback on a run, and say whether it is new."""
        given = {name: value for name, value in fields.items() if name in feedback.GIVEN}
        return await self._database.write(feedback.give, caller, run_id, given)

    async def get(self, caller: Caller, feedback_id: str) -> Feedback:
        return await self._database.read(feedback.get, caller, feedback_id)

    async def delete(self, caller: Caller, feedback_id: str) -> None:
        await self._database.write(feedback.delete, caller, feedback_id)

    async def recent(self, caller: Caller, only: FeedbackQuery, *, after: str | None, limit: int) -> Page[Feedback]:
        return await self._database.read(feedback.recent, caller, only, after=after, limit=limit)

    async def totals(self, caller: Caller, only: FeedbackQuery) -> list[FeedbackTotals]:
        return await self._database.read(feedback.totals, caller, only)

    async def export(self, caller: Caller, only: FeedbackQuery) -> str:
        """JSONL with a case for each run whose right answer is known, the oldest first. The latest correction wins."""
        chosen: dict[str, Feedback] = {}
        after = None
        while True:
            page = await self.recent(caller, only, after=after, limit=500)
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
